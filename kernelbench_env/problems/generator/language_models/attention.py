"""Rotary embeddings, and attention with grouped heads: over a cache, and over a prompt."""

from kernelbench_env.problems.generator.language_models import weights
from kernelbench_env.problems.generator.language_models.sheet import BF16, Sheet

_ROTATE = """def rotate(x, cos, sin):
{}"""
_HALVES = """    first, second = {0}.float().chunk(2, dim=-1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)"""
_PAIRS = """    even, odd = {0}.float().unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)"""
_LONGEST_CONTEXT = 16384


def rotary(sheet: Sheet) -> None:
    heads, _, head = _heads(sheet)
    sheet.workloads("num_tokens", sheet.fitting(heads * head))
    sheet.size("max_position", (512, 1024), (4096, 8192, 32768))
    sheet.normal("q", "num_tokens, num_heads, head_dim")
    sheet.normal("k", "num_tokens, num_kv_heads, head_dim")
    sheet.input("positions", "torch.randint(0, max_position, (num_tokens,))")
    if sheet.chance(35):
        sheet.say("qk_norm", "Gives each head of the queries and keys an RMS norm.")
        weights.define_rms_norm(sheet)
        q_weight, k_weight = (weights.norm_weight(sheet, name, "head_dim") for name in ("q_weight", "k_weight"))
        sheet.write(f"q, k = rms_norm(q, {q_weight}), rms_norm(k, {k_weight})")
    paired, partial = sheet.chance(35), sheet.chance(25)
    part = "the first half of each head" if partial else "queries and keys"
    sheet.say("rotary", f"Applies rotary embeddings to {part}{', in adjacent pairs' * paired}.")
    turning = (_PAIRS if paired else _HALVES).format("x[..., : x.shape[-1] // 2]" if partial else "x")
    result = "torch.cat([turned.to(x.dtype), x[..., x.shape[-1] // 2 :]], dim=-1)" if partial else "turned.to(x.dtype)"
    sheet.helper(_ROTATE.format(f"{turning}\n    return {result}"))
    count, base = f"head_dim // {4 if partial else 2}", sheet.choice(("1e4", "5e5", "1e6"))
    frequencies = f"{base} ** -(torch.arange({count}) / ({count}))"
    if sheet.chance(50):
        sheet.write(f"angles = positions[:, None, None] * {sheet.buffer('inv_freq', frequencies)}")
        sheet.write("cos, sin = angles.cos(), angles.sin()")
    else:
        angles = f"angles = torch.outer(torch.arange(max_position), {frequencies})"
        cos, sin = sheet.buffer("cos", "angles.cos()", angles), sheet.buffer("sin", "angles.sin()")
        sheet.write(f"cos, sin = {cos}[positions, None], {sin}[positions, None]")
    if not sheet.chance(25):
        sheet.write("return rotate(q, cos, sin), rotate(k, cos, sin)")
        return
    sheet.say("cache", "Writes the keys and values to their slots in a cache.")
    sheet.prepare("num_slots = num_tokens + num_tokens // 2 + 16")
    sheet.normal("v", "num_tokens, num_kv_heads, head_dim")
    sheet.input("slots", "torch.randperm(num_slots)[:num_tokens]")
    for cache in ("k_cache", "v_cache"):
        sheet.normal(cache, "num_slots, num_kv_heads, head_dim")
    sheet.write("k_cache[slots] = rotate(k, cos, sin)", "v_cache[slots] = v", "return rotate(q, cos, sin)")


def decode(sheet: Sheet) -> None:
    heads, kv_heads, head = _heads(sheet)
    shortest = 128 if sheet.gpu else 16
    tokens = sheet.fitting(shortest * kv_heads * head, 4 * shortest * heads * head) * shortest
    sheet.workloads("batch_size", min(256, tokens // shortest))
    sheet.beside("max_len", shortest, lambda batch: min(_LONGEST_CONTEXT, tokens // batch))
    sheet.say("decode_attention", "Attention of one new token for each sequence, with grouped heads, over a cache.")
    sheet.normal("q", "batch_size, num_heads, head_dim")
    paged, kind = sheet.chance(50), sheet.choice(("bf16", "bf16", "bf16", "fp8", "int8"))
    sheet.size("page_size", (4, 8, 16), (1, 16, 16, 32, 64))
    slots, pick = ("num_pages, page_size", "[block_table].flatten(1, 2)") if paged else ("batch_size, max_len", "")
    if paged:
        sheet.say("paged", "The cache is in pages.")
        sheet.prepare("pages_each = (max_len + page_size - 1) // page_size")
        sheet.prepare("num_pages = batch_size * pages_each + 7")
    if kind != "bf16":
        sheet.say(kind, f"Keys and values are {kind}, with a scale for each token and head.")
    for name in ("k", "v"):
        sheet.write(f"{name} = {_cached(sheet, name, f'{slots}, num_kv_heads', kind, pick)}")
    if paged:
        table = "torch.randperm(num_pages, dtype=torch.int32)[: batch_size * pages_each].view(batch_size, -1)"
        sheet.input("block_table", table)
    sheet.input("lengths", "torch.randint(max_len // 2, max_len + 1, (batch_size,), dtype=torch.int32)")
    sheet.write(
        "grouped = q.unflatten(1, (k.shape[2], -1)).float()",
        'scores = torch.einsum("bhgd,bthd->bhgt", grouped, k.float()) * q.shape[-1] ** -0.5',
        "distance = lengths[:, None, None, None] - 1 - torch.arange(k.shape[1], device=q.device)",
    )
    _mask(sheet, sheet.choice(("", "", "", "window", "softcap")), "distance < 0")
    out = 'torch.einsum("bhgt,bthd->bhgd", scores.softmax(dim=-1).to(q.dtype), v).flatten(1, 2)'
    if sheet.chance(25):
        sheet.say("lse", "It also returns the log of each softmax's sum.")
        out += ", scores.logsumexp(dim=-1).flatten(1)"
    sheet.write(f"return {out}")


def prefill(sheet: Sheet) -> None:
    heads, _, head = _heads(sheet)
    kind = sheet.choice(("fused", "fused", "window", "softcap", "sinks", "documents", "prefix"))
    # A fused reference keeps no scores in memory. With a cached prefix there are twice as many keys.
    scores = 1 if kind == "fused" else heads * (2 if kind == "prefix" else 1)

    def most_sequences(length: int) -> int:
        return sheet.fitting(length * max(heads * head, scores * length), 4 * heads * head * length * length)

    least = 32 if sheet.gpu else 8
    sheet.workloads("seq_len", max(n for n in range(least, 8193, least) if n == least or most_sequences(n)), least)
    sheet.beside("batch_size", 1, lambda length: min(16, most_sequences(length)))
    sheet.say("causal_attention", "Causal attention with grouped heads.")
    sheet.normal("q", "batch_size, seq_len, num_heads, head_dim")
    if kind == "prefix":
        sheet.say("prefix", "The keys and values start with those of a cached prefix.")
        sheet.prepare("kv_len = seq_len + seq_len * 3 // 4 + 3")
    for name in ("k", "v"):
        sheet.normal(name, f"batch_size, {'kv_len' if kind == 'prefix' else 'seq_len'}, num_kv_heads, head_dim")
    if kind == "fused":
        sheet.write(
            "q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)",
            "out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)",
            "return out.transpose(1, 2).flatten(2)",
        )
        return
    sheet.write(
        "grouped = q.unflatten(2, (k.shape[2], -1)).float()",
        'scores = torch.einsum("bshgd,bthd->bhgst", grouped, k.float()) * q.shape[-1] ** -0.5',
        "position = torch.arange(k.shape[1], device=q.device)",
        f"distance = position[{'-q.shape[1] ' * (kind == 'prefix')}:, None] - position",
    )
    hidden = "distance < 0"
    if kind == "documents":
        sheet.say("packed", "Each row packs several documents, and a token sees only its own.")
        sheet.input("documents", "torch.randint(0, 4, (batch_size, seq_len)).sort().values")
        hidden = "(distance < 0) | (documents[:, None, None, :, None] != documents[:, None, None, None, :])"
    _mask(sheet, kind, hidden)
    if kind == "sinks":
        sheet.say("sinks", "Each head has a sink, which takes a share of the softmax and has no value.")
        sinks = sheet.layer("sinks", f"nn.Parameter(2 + torch.randn(num_heads, {BF16}))")
        sheet.write(
            f"sinks = {sinks}.float().view(k.shape[2], -1, 1, 1).expand(*scores.shape[:-1], 1)",
            "probabilities = torch.cat([scores, sinks], dim=-1).softmax(dim=-1)[..., :-1]",
        )
    else:
        sheet.write("probabilities = scores.softmax(dim=-1)")
    sheet.write('return torch.einsum("bhgst,bthd->bshgd", probabilities.to(q.dtype), v).flatten(2)')


def _heads(sheet: Sheet) -> tuple[int, int, int]:
    kv_heads = sheet.size("num_kv_heads", (1, 2), (1, 2, 4, 4, 8, 8))
    groups = [group for group in (2, 3, 4, 4, 5, 7, 8, 8, 16) if 8 <= group * kv_heads <= 40]
    heads = sheet.constant("num_heads", kv_heads * sheet.choice(groups if sheet.gpu else (2, 3, 4)))
    return heads, kv_heads, sheet.size("head_dim", (16, 32), (64, 64, 96, 128, 128, 128, 256))


def _cached(sheet: Sheet, name: str, shape: str, kind: str, pick: str) -> str:
    """The code of each sequence's keys or values, in bfloat16."""
    if kind == "bf16":
        return sheet.normal(f"{name}_cache", f"{shape}, head_dim") + pick
    fp8 = f"torch.randn({shape}, head_dim, {BF16}).to(torch.float8_e4m3fn)"
    sheet.input(
        f"{name}_cache", fp8 if kind == "fp8" else f"torch.randint(-127, 128, ({shape}, head_dim), dtype=torch.int8)"
    )
    scales = f"torch.rand({shape}, {BF16}) + 0.5"
    sheet.input(f"{name}_scale", scales if kind == "fp8" else f"({scales}) / 73")
    return f"({name}_cache.to(q.dtype) * {name}_scale[..., None]){pick}"


def _mask(sheet: Sheet, kind: str, hidden: str) -> None:
    if kind == "softcap":
        cap = sheet.choice((5, 10, 20))
        sheet.say("softcap", "The scores are soft-capped.")
        sheet.write(f"scores = {cap} * torch.tanh(scores / {cap})")
    elif kind == "window":
        sheet.size("window", (7, 8, 12), (64, 100, 128, 256))
        sheet.say("window", "A token sees only a sliding window.")
        hidden = f"({hidden}) | (distance >= self.window)"
    sheet.write(f'scores = scores.masked_fill({hidden}, float("-inf"))')
