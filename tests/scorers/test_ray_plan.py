import pytest

from kernelbench_env.config import ScoringSettings
from kernelbench_env.errors import HostError, InputError
from kernelbench_env.scorers.ray.plan import Plan, barred_nodes, make_plan

H100 = {"CPU": 96, "GPU": 8, "accelerator_type:H100": 1}
A100 = {"CPU": 32, "GPU": 4, "accelerator_type:A100": 1}
CPUS = {"CPU": 64}


def plan(nodes, free=None, **settings):
    total = {name: sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU")}
    return make_plan(ScoringSettings(**settings), nodes, total | (free or {}))


def test_the_commonest_gpu_model_is_taken_with_cores_to_build():
    assert plan([A100, H100, CPUS]) == Plan(8, True, "H100", 2, builders=10, builder_cores=4)


def test_settings_choose_the_model_and_the_numbers():
    assert plan([A100, H100], gpu_type="a100", max_devices=3, build_workers=8) == Plan(3, True, "A100", 2, 2, 4)


def test_what_a_trainer_holds_is_left_to_it():
    assert plan([H100], free={"GPU": 2, "CPU": 4}) == Plan(2, True, "H100", 2, builders=2, builder_cores=0)


def test_cpp_takes_one_judge_for_each_node():
    assert plan([H100, CPUS], language="cpp") == Plan(2, False, None, 1, 2, 4)


@pytest.mark.parametrize(("shares", "allowed"), [(1, ["abc"]), (2, ["ac", "b"]), (3, ["a", "b", "c"])])
def test_shares_of_the_nodes_do_not_meet_and_leave_out_a_head_without_cpus(shares, allowed):
    nodes = {"head": {"memory": 1}, "a": CPUS, "b": H100, "c": CPUS}
    assert [nodes.keys() - barred for barred in barred_nodes(nodes, shares)] == list(map(set, allowed))


@pytest.mark.parametrize(
    ("nodes", "settings", "error", "message"),
    [
        ([H100], {"gpu_type": "B200"}, HostError, "no B200 GPU. Its GPUs: 8 x H100"),
        ([CPUS], {"language": "triton"}, HostError, "no GPU"),
        ([H100], {"free": {"GPU": 0}}, HostError, "no room"),
        ([H100], {"devices": "cuda:0"}, InputError, "max_devices"),
        ([H100], {"devices": "cpu", "language": "cuda"}, InputError, "need a GPU"),
    ],
)
def test_what_cannot_be_placed_is_refused(nodes, settings, error, message):
    with pytest.raises(error, match=message):
        plan(nodes, **settings)
