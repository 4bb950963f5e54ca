"""Ask your own questions of two traces: python analyse_in_pandas.py BEFORE AFTER"""

import sys

from profile_run.analysis import compare

comparison = compare(sys.argv[1], sys.argv[2])
before = comparison.before

print("Stages that changed")
changed = comparison.stages.query("verdict not in ('same', 'unclear')")
print(changed[["phase", "stage", "before_ms_per_step", "after_ms_per_step", "verdict"]].to_string(index=False))

print("\nCopies per step before the change, by stage")
copies = before.kernels.query("kind == 'copy'")
print(copies.groupby(["phase", "stage"])[["calls_per_step", "ms_per_step"]].sum().to_string())

print("\nShare of each step in which the GPU waited for the host")
steps = before.steps.query("phase != 'other'")
print((steps.host_wait_ns / steps.span_ns).groupby(steps.phase).describe().round(3).to_string())
