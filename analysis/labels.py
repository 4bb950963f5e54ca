"""What a range's name says: the stage it stands for, whether a library opened it, and whether it is a step."""

import re
from dataclasses import dataclass

OUTSIDE_STEPS = "other"
WITHOUT_STEPS = "all"
GENERIC_PHASE = "step"
PHASE_ORDER = ("prefill", "mixed", "decode", "verify")

OPERATOR_MARK = ", op_id = "
_OPERATOR_DETAILS = re.compile(r", (?:op_id|seq|stashed seq|sizes|input_op_ids) = ")  # from PyTorch's emit_nvtx
_COUNTED_WORDS = ("layer", "block", "expert", "step", "iter", "iteration", "batch", "rank")
# Both alternatives look back from the first digit, which lets the search skip everything that is not a digit.
_COUNTER = re.compile(
    r"[0-9](?:(?<![^_.#\s\[(:/=-].)(?:(?<=0)x[0-9a-f]+|[0-9]*)(?![^_.\s\]):/,'\"-])"  # a number that stands apart
    rf"|(?i:{'|'.join(f'(?<={word}.)' for word in _COUNTED_WORDS)})[0-9]*(?![A-Za-z0-9]))"
)
_LIBRARY_DOMAIN = re.compile(
    r"cu(BLAS(Lt)?|DNN|SPARSE(Lt)?|SOLVER|FFT|TENSOR|File)|[NR]CCL|CCCL|CUB|Thrust|MPI|UCX|UCC|NVSHMEM|TensorRT",
    re.IGNORECASE,
)
_LIBRARY_RANGE = re.compile(r"[nr]ccl[:A-Z]|gloo:|cublas(Lt)?[A-Z]|cudnn[A-Z]|cub::|thrust::|MPI_[A-Z]")

_NAMED_PHASE = re.compile(
    r"(prefill|decode|mixed|verify)(?:[ _]step)?(?:[ _.#:-]*\d+|\[\d+\])?(?P<details>[ :,]*[\[(]?\s*\w+ ?= ?.*)?",
    re.IGNORECASE,
)
_VLLM = re.compile(r"execute_(?:\d+_)?context_(\d+)\((?:sq)?(\d+)[^)]*\)_generation_(\d+)\((?:sq)?(\d+)[^)]*\)")
_VLLM_OLD = re.compile(r"execute_new_(\d+)_cached_(\d+)")
_SGLANG = re.compile(r"step\[([A-Z_]+)\b.*\]")
_SGLANG_MODES = {
    "EXTEND": "prefill",
    "SPLIT_PREFILL": "prefill",
    "DECODE": "decode",
    "MIXED": "mixed",
    "VERIFY": "verify",
    "TARGET_VERIFY": "verify",
}
_TENSORRT_LLM = re.compile(r"\[Executor\] _forward_step[ \d]*: (\d+) ctx reqs, (?:(\d+) ctx tokens, )?(\d+) gen reqs")
_PROFILER_STEP = re.compile(r"ProfilerStep#\d+")
_ANY_STEP = re.compile(r"prefill|decode|mixed|verify|execute_|step\[|\[Executor\]|ProfilerStep#", re.IGNORECASE)
_BATCH = re.compile(r"\b(?:bs|batch|batch_size) ?= ?(\d{1,15})")
_TOKENS = re.compile(r"\b(?:toks|tokens|num_tokens) ?= ?(\d{1,15})")


@dataclass(frozen=True)
class StepLabel:
    phase: str
    batch: int | None = None
    tokens: int | None = None
    is_fallback: bool = False  # counts only where no other step is open
    is_stage: bool = False  # inside another step, it shows as a stage


def without_operator_details(name: str) -> str:
    """An operator's name with `, op_id = 91` and the like cut down to `OPERATOR_MARK`; any other name as it is."""
    details = _OPERATOR_DETAILS.search(name)
    return name[: details.start()] + OPERATOR_MARK if details else name


def fold(name: str) -> str:
    """`layer_7` becomes `layer_*`; `k2q` and `fp8` stay."""
    return _COUNTER.sub("*", name)


def is_library_domain(domain: str) -> bool:
    return bool(_LIBRARY_DOMAIN.fullmatch(domain))


def is_library_range(name: str) -> bool:
    """By name: for PyTorch's operators, formats without domains, and files cut after the domain got its name."""
    return name.endswith(OPERATOR_MARK) or bool(_LIBRARY_RANGE.match(name))


def step_label(name: str) -> StepLabel | None:
    if not _ANY_STEP.match(name) or name.endswith(OPERATOR_MARK):
        return None
    if match := _NAMED_PHASE.fullmatch(name):
        return sized_step(match[1].lower(), name, is_stage=True)
    if match := _VLLM.match(name):
        prefills, prefill_tokens, decodes, decode_tokens = map(int, match.groups())
        return _engine_step(prefills, decodes, prefill_tokens + decode_tokens)
    if match := _VLLM_OLD.fullmatch(name):  # a cached request may be a decode or the next chunk of a prefill
        return StepLabel(GENERIC_PHASE, batch=int(match[1]) + int(match[2]))
    if match := _SGLANG.fullmatch(name):
        return sized_step(_SGLANG_MODES.get(match[1], match[1].lower()), name)
    if match := _TENSORRT_LLM.match(name):
        return _engine_step(int(match[1]), int(match[3]), int(match[2]) + int(match[3]) if match[2] else None)
    return StepLabel(GENERIC_PHASE, is_fallback=True) if _PROFILER_STEP.fullmatch(name) else None


def sized_step(phase: str, name: str, is_stage: bool = False) -> StepLabel:
    """A step whose size is whatever its name gives as `bs=` and `tokens=`."""
    batch, tokens = (int(match[1]) if (match := pattern.search(name)) else None for pattern in (_BATCH, _TOKENS))
    return StepLabel(phase, batch, tokens, is_stage=is_stage)


def _engine_step(prefills: int, decodes: int, tokens: int | None) -> StepLabel | None:
    if not prefills and not decodes:
        return None
    return StepLabel(
        "mixed" if prefills and decodes else "prefill" if prefills else "decode", prefills + decodes, tokens
    )
