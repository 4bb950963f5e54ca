"""What a record is, whatever its stage, judged by its name."""

import re

KINDS = ("GEMM", "attention", "copy", "collective", "norm", "elementwise", "other")

# The first match wins, so an all-reduce fused with a norm is a collective, and a GEMM fused with anything a GEMM.
_PATTERNS = [
    (kind, re.compile(pattern))
    for kind, pattern in (
        # Inductor names a kernel after every operator near it, so only the prefix can be believed.
        ("norm", r"^triton_(red|per)_.*(norm|rsqrt)"),
        ("elementwise", r"^triton_(poi|red|per|for)_"),
        (
            "collective",
            r"[nr]ccl|nvshmem|rocshmem|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|cross_device_reduce"
            r"|quick_?reduce|deep_ep|moe_?a2a|sendrecv|^mori",
        ),
        ("copy", r"reshape_and_cache|concat_and_cache|store_kv_?cache|set_(mla_)?kv_buffer|(copy|swap)_blocks"),
        ("norm", r"attention_residual|attn_?res(?![a-z])|kda_output_norm"),  # named after attention, but not part of it
        (
            "attention",
            r"attention|attn|fmha|sdpa|flash_?(fwd|bwd|mla|kda)|flash::|\bmha|_mha|(?<![a-z])mla(?![a-z])|xqa"
            r"|batch(prefill|decode)|mergestates|^(aiter::)?pa_|aiter\d+pa_|^reduce_segments|^_fwd_(grouped_)?kernel"
            r"|^bwd_kernel_d[kq]|gqa_sparse|gated_delta|(?<![a-z])kda(?![a-z])",
        ),
        (
            "GEMM",
            r"gemm|gemv|matmul|mat_?mul|mul_mat|nvjet|^cijk_|_cijk_|xmma|cublas|hipblas|rocblas|splitkreduce|wvsplitk"
            r"|(?<![a-z])(b|add|scaled_|grouped_)?mm(?![a-z])|^triton_tem_|marlin|machete|fused_moe_kernel|fmoe"
            r"|ck_moe|moe_stage[12]|conv(olve|olution|[123]d|_)|implicit_conv|[wd]grad|fprop|winograd|scudnn"
            r"|miopensp3asmconv",
        ),
        ("other", r"topk|top_k|sort|sampling"),
        ("norm", r"norm(?!al)|(?<![a-z])(bn|ln)_(fw|bw)|rowwisemoments|gammabeta|cucomputegradinput"),
        (
            "copy",
            r"copy|memcpy|(?<![a-z])cpy_|transpose|concat|nchwtonhwc|nhwctonchw",
        ),
        (
            "elementwise",
            r"elementwise|pointwise|eltwise|reduce|softmax|silu|gelu|relu|swiglu|sigmoid|act_and_mul|activat|rotary"
            r"|rope|quant|cvt_|convert|cast|fill|memset|index_?select|indexing|gather|scatter|embedding|get_rows|dropout"
            r"|multi_tensor_apply|finalize|moe_sum|unary|binary|subtensorop|optensor|scale_|pool",
        ),
    )
]
# Kernels that only run the functor they are given: their template arguments say what they do.
_WRAPPER = re.compile(r"::kernel\d?$|::device_kernel$|::kentry$|^kernel$")
_ANONYMOUS = re.compile(r"\(anonymous namespace\)::|<unnamed>::|^void ")
_TORCH_OPERATION = re.compile(r"\b\w*(?:Functor|_kernel|KernelImpl|Ops)\w*")
_TORCH_ADAPTER = re.compile(r"gpu_\w*kernel\w*|[AB]?UnaryFunctor|BinaryFunctor")
_RETURN_TYPE = re.compile(r"^std::enable_if<.*?>::type ")


def function_name(name: str) -> str:
    """A C++ kernel's qualified name, without its return type, template arguments and parameters."""
    if "<" not in name and not name.endswith(")"):
        return name
    bare = _ANONYMOUS.sub("", _RETURN_TYPE.sub("", name))
    return re.split(r"[<(]", bare, maxsplit=1)[0].strip() or name


def short_name(name: str) -> str:
    """A name for a narrow column. For PyTorch's and CUTLASS's generic kernels, it says what they were given to run."""
    if name.startswith(("Memcpy", "Memset")):
        return name
    function = function_name(name)
    if function.startswith("at::native::"):
        function = function.removeprefix("at::native::")
        generic = next((word for word in ("elementwise", "reduce") if f"{word}_kernel" in function), None)
        operations = _TORCH_OPERATION.findall(name.partition("<")[2]) if generic else []
        specific = [operation for operation in operations if not _TORCH_ADAPTER.fullmatch(operation)]
        return f"{generic}: {specific[0]}" if specific else function
    if _WRAPPER.search(function.lower()) and "<" in name:
        return function_name(name.partition("<")[2]).partition(">")[0] or function
    return function


def kernel_kind(name: str) -> str:
    """Template arguments name types from all over (`cutlass::bfloat16_t`), so they count only for a wrapper."""
    function = function_name(name).lower()
    if "elementwise_kernel" in function:
        return "copy" if re.search(r"copy_kernel|CopyFunctor", name) and "index" not in function else "elementwise"
    subject = name.lower() if _WRAPPER.search(function) else function
    return next((kind for kind, pattern in _PATTERNS if pattern.search(subject)), "other")
