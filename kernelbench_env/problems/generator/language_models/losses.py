"""Losses over a vocabulary. Each is given for every token, since a mean of thousands would hide a wrong one."""

from kernelbench_env.problems.generator.language_models import weights
from kernelbench_env.problems.generator.language_models.sheet import BF16, Sheet

_VOCABULARIES = (32000, 32064, 49152, 50257, 65536, 100352, 128256, 129280, 151936)
_FEWEST_TOKENS = 16  # nobody trains on one
_LOGITS = f"3 * torch.randn(num_tokens, vocab_size, {BF16})"


def of_logits(sheet: Sheet) -> None:
    vocabulary = sheet.size("vocab_size", (509, 1000, 1024), _VOCABULARIES)
    sheet.workloads("num_tokens", sheet.fitting(vocabulary), _FEWEST_TOKENS)
    sheet.input("logits", _LOGITS)
    sheet.write("logits = logits.float()")
    sheet.choice((_cross_entropy, _cross_entropy, _log_probabilities, _distillation))(sheet)


def with_head(sheet: Sheet) -> None:
    hidden = weights.hidden_size(sheet, 2048)
    fitting = [size for size in _VOCABULARIES if size * hidden <= 160 << 20]
    vocabulary = sheet.size("vocab_size", (509, 1000, 1024), fitting)
    sheet.workloads("num_tokens", sheet.fitting(vocabulary, 2 * hidden * vocabulary), _FEWEST_TOKENS)
    sheet.say("lm_head", "Projects to the vocabulary.")
    sheet.input("x", f"2 * torch.randn(num_tokens, hidden_size, {BF16})")
    matrix = weights.parameter(sheet, "weight", "vocab_size, hidden_size", "hidden_size")
    sheet.write(f"logits = F.linear(x, {matrix}).float()")
    sheet.choice((_cross_entropy, _log_probabilities))(sheet)


def _cross_entropy(sheet: Sheet) -> None:
    sheet.say("cross_entropy", "Gives each token's cross-entropy, or zero where its target is -100.")
    targets = "torch.randint(0, vocab_size, (num_tokens,)).masked_fill(torch.rand(num_tokens) < 0.1, -100)"
    sheet.input("targets", targets)
    kind = sheet.choice(("", "", "smoothed", "softcap", "z_loss"))
    if kind == "softcap":
        cap = sheet.choice((15, 30))
        sheet.say(kind, "The logits are soft-capped.")
        sheet.write(f"logits = {cap} * torch.tanh(logits / {cap})")
    if kind == "smoothed":
        sheet.say(kind, "The labels are smoothed.")
    loss = f'F.cross_entropy(logits, targets, reduction="none"{", label_smoothing=0.1" * (kind == "smoothed")})'
    if kind == "z_loss":
        sheet.say(kind, "A z-loss is added.")
        sheet.write("z_loss = 0.01 * logits.logsumexp(dim=-1).square() * (targets != -100)")
        loss += " + z_loss"
    sheet.write(f"return {loss}")


def _log_probabilities(sheet: Sheet) -> None:
    sheet.input("targets", "torch.randint(0, vocab_size, (num_tokens,))")
    tempered = sheet.choice(("", " / 0.7", " / 1.2"))
    sheet.write(
        f"log_probs = F.log_softmax(logits{tempered}, dim=-1)",
        "chosen = log_probs.gather(-1, targets[:, None]).squeeze(-1)",
    )
    if sheet.chance(50):
        sheet.say("log_probs_entropy", "Gives each target's log probability, and each token's entropy.")
        sheet.write("return chosen, -(log_probs.exp() * log_probs).sum(dim=-1)")
    else:
        sheet.say("policy_gradient", "Gives each token's policy-gradient loss, or zero where it is masked.")
        sheet.input("advantages", "torch.randn(num_tokens)")
        sheet.input("mask", "torch.rand(num_tokens) < 0.8")
        sheet.write("return -advantages * chosen * mask")


def _distillation(sheet: Sheet) -> None:
    sheet.input("teacher_logits", _LOGITS)
    tempered, (first, second) = (
        sheet.choice(("", " / 2")),
        sheet.choice((("teacher", "student"), ("student", "teacher"))),
    )
    sheet.say("kl_divergence", f"Gives each token's divergence KL({first} || {second}).")
    sheet.write(
        f"student = F.log_softmax(logits{tempered}, dim=-1)",
        f"teacher = F.log_softmax(teacher_logits.detach().float(){tempered}, dim=-1)",
        f"return ({first}.exp() * ({first} - {second})).sum(dim=-1)",
    )
