from pathlib import Path

import pytest
from trace_writers import Program, stages_of, write_kineto

from profile_run.analysis import InputError, report

RULES = """
[steps]
decode = '^generate_token'

[ranges]
"model/attention" = 'self_attn$'
"" = '^noise$'

[kernels]
"planning/selector" = ['select', 'topk']

[kinds]
attention = '^my_kernel$'
"""


@pytest.fixture
def trace(tmp_path):
    program = Program()
    with program.range("generate_token bs=4"), program.range("noise"):
        program.stage("layers.3.self_attn", 100, kernel="my_kernel")
        program.launch("topk", 10)
        program.stage("planning", 1, kernel="select")
    return write_kineto(program, tmp_path)


@pytest.mark.parametrize("content", [RULES, "\ufeff" + RULES.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_rules_name_steps_stages_and_kinds(trace, tmp_path, content):
    (tmp_path / "rules.toml").write_bytes(content.encode())
    result = report(trace, rules=tmp_path / "rules.toml")
    assert stages_of(result, "decode") == {
        "model": (1, 100),
        "model/attention": (1, 100),
        "planning": (2, 11),
        "planning/selector": (2, 11),
    }
    assert result.kinds.set_index("kind").ns.to_dict() == {"attention": 100, "other": 11}
    assert result.steps.batch.tolist() == [4] and result.warnings == []


def test_rules_that_match_nothing_are_reported(trace, tmp_path):
    (tmp_path / "rules.toml").write_text("[steps]\ndecode = 'genrate'")
    assert report(trace, rules=tmp_path / "rules.toml").warnings == [
        "No rule under [steps] matches a name in the trace."
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no rules"),
        (RULES.encode("utf-16"), "UTF-8"),
        (b"[kernels]\na = gemm", "line 2"),
        (b"[kernel]\na = 'x'", "'kernel' is not one of"),
        (b"[kernels]\na = 3", "must be a pattern"),
        (b"[kernels]\na = '('", "not a regular expression"),
        (b"[kinds]\nmatmul = 'x'", "the kinds are GEMM"),
        (b"[steps]\nother = 'x'", "cannot name a phase"),
        pytest.param(b"#" * (2**20 + 1), "limit of 1 MiB", id="huge"),
    ],
)
def test_bad_rule_files(trace, tmp_path, content, cause):
    (tmp_path / "rules.toml").write_bytes(content)
    with pytest.raises(InputError, match=rf"rules\.toml: .*{cause}"):
        report(trace, rules=tmp_path / "rules.toml")


def test_the_minimax_m3_example(tmp_path):
    expected = {
        "void tensorrt_llm::kernels::minimaxM3Fp8QKVIndexerNormRopeKVInsertKernel(int)": ("producer",),
        "void vllm::fusedMiniMaxM3QNormRopeKVInsertKernel<float>(int)": ("producer",),
        "_index_block_score_kernel": ("sparse_planning", "block_scores"),
        "void tensorrt_llm::kernels::minimaxM3SelectBlocksSmallKernel<2, true>(int)": ("sparse_planning", "selector"),
        "_topk_index_merge_kernel": ("sparse_planning", "selector"),
        "void k2q_build_row_map_kernel<128>(int)": ("sparse_planning", "k2q"),
        "_gqa_sparse_fwd_kernel": ("attention",),
        "_merge_topk_attn_out_kernel": ("attention", "combine"),
    }
    program = Program()
    for name in expected:
        program.launch(name, 1)
    records = report(
        write_kineto(program, tmp_path), rules=Path(__file__).parents[2] / "examples/m3_rules.toml"
    ).records
    assert dict(zip(records.name, records.path, strict=True)) == expected
