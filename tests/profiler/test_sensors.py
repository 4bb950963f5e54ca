"""The vendors' libraries are replaced by tables of answers."""

import contextlib
import sys
import time
import types

import pynvml
import pytest

from profile_run.analysis import InputError
from profile_run.profiler.sensors import Reading, open_sensors
from profile_run.profiler.watch import Watch, alone_on, watch_cards


def reading(processes, mhz=1980, throttling=()):
    return Reading(mhz, 3201, 40, 300, frozenset(throttling), processes)


def watched(**cards):
    watch = Watch({})
    watch.readings = {card: list(enumerate(readings)) for card, readings in cards.items()}
    return watch


def test_nvml_is_read_and_what_it_withholds_is_unknown(monkeypatch):
    def refuse(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "Init": None,
        "Shutdown": None,
        "DeviceGetCount": 1,
        "DeviceGetHandleByIndex": 0,
        "DeviceGetPciInfo": types.SimpleNamespace(domain=0, bus=0x1B, device=0),
        "DeviceGetClockInfo": 1500,
        "DeviceGetTemperature": 85,
        "DeviceGetPowerUsage": 700_000,
        "DeviceGetCurrentClocksThrottleReasons": 0x1 | 0x4 | 0x40,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, answer=answer: answer)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", refuse)
    with watch_cards() as watch:
        time.sleep(0.5)
    (state,) = watch.of_worker("0000:1b:00", 0, time.monotonic())
    assert state.pop("readings") >= 3
    assert state == {
        "card": "0000:1b:00",
        **dict.fromkeys(("sm_mhz", "lowest_sm_mhz", "memory_mhz"), 1500),
        "temperature_c": 85,
        "power_w": 700,
        "throttling": {"heat": 1, "power cap": 1},
        "shared": None,
    }


def test_amd_smi_is_read(monkeypatch):
    names = types.SimpleNamespace(GFX="gfx", MEM="mem", HOTSPOT=0, CURRENT=0)
    smi = types.SimpleNamespace(
        **dict.fromkeys(("AmdSmiClkType", "AmdSmiTemperatureType", "AmdSmiTemperatureMetric"), names),
        AmdSmiException=LookupError,
        amdsmi_init=lambda: None,
        amdsmi_shut_down=lambda: None,
        amdsmi_get_processor_handles=lambda: [0],
        amdsmi_get_gpu_device_bdf=lambda card: "0000:C1:00.0",
        amdsmi_get_clock_info=lambda card, clock: {"clk": {"gfx": 2100, "mem": "N/A"}[clock]},
        amdsmi_get_temp_metric=lambda *_: 61,
        amdsmi_get_power_info=lambda card: {"current_socket_power": 550},
        amdsmi_get_violation_status=lambda card: {"active_ppt_pwr": True, "active_hbm_thrm": "N/A"},
        amdsmi_get_gpu_process_list=lambda card: [{"pid": 0}],
    )
    monkeypatch.setitem(sys.modules, "amdsmi", smi)
    with open_sensors() as sensors:
        assert sensors["0000:c1:00"]() == Reading(2100, None, 61, 550, frozenset(["power cap"]), 1)


@pytest.mark.parametrize(("others", "ours", "shared"), [(0, 1, False), (1, 1, True), (7, 8, False), (8, 8, True)])
def test_a_worker_answers_only_for_the_time_that_it_measured(others, ours, shared):
    watch = watched(
        a=[reading(2, 345, ["heat"]), reading(1, 1900), reading(1 + others, 1700, ["power cap"]), reading(0)]
    )
    (state,) = watch.of_worker("a", 1, 2, ours)
    assert (state["sm_mhz"], state["throttling"], state["shared"]) == (1800, {"power cap": 0.5}, shared)


@pytest.mark.parametrize("own_pid_known", [True, False])
def test_a_benchmark_stops_when_another_process_joins_its_card(monkeypatch, own_pid_known):
    others = [0 if own_pid_known else 1]
    sensors = {"a": lambda: Reading(None, None, None, None, None, others[0], own_pid_known)}
    monkeypatch.setattr("profile_run.profiler.watch.open_sensors", lambda: contextlib.nullcontext(sensors))
    with alone_on("a") as check, alone_on("unreadable") as check_unreadable:
        others[0] += 1
        check_unreadable()
        with pytest.raises(InputError, match="another process is using the GPU"):
            check()


def test_a_program_may_bring_many_processes_to_some_of_the_cards():
    counts = {"own": [0, 3, 0], "shared": [1, 2, 1], "joined": [0, 2, 1], "theirs": [1, 1, 1], "idle": [0, 0, 0]}
    states = watched(**{card: map(reading, each) for card, each in counts.items()}).of_program()
    assert {state["card"]: state["shared"] for state in states} == {"own": False, "shared": True, "joined": True}
