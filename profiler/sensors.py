"""Reading the cards' clocks, temperature, throttling and users, through NVML or amd-smi. Nothing is ever set."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from profile_run.analysis.conditions import POWER_CAP


@dataclass(frozen=True)
class Reading:
    """One look at one card. A figure that the card does not give is None."""

    sm_mhz: float | None
    memory_mhz: float | None
    temperature_c: float | None
    power_w: float | None
    throttling: frozenset[str] | None
    processes: int | None  # that compute on the card, this one aside
    lists_this_one: bool = False  # never in a container that numbers its processes differently from the driver


Sensors = dict[str, Callable[[], Reading]]  # by PCI address

_NVML_REASONS = {0x4: POWER_CAP, 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
_AMD_REASONS = {
    "active_ppt_pwr": POWER_CAP,
    **dict.fromkeys(("active_prochot_thrm", "active_socket_thrm", "active_vr_thrm", "active_hbm_thrm"), "heat"),
}


def pci_address(domain: int, bus: int, device: int) -> str:
    """The one name for a card that PyTorch and both vendors' libraries know."""
    return f"{domain:04x}:{bus:02x}:{device:02x}"


@contextmanager
def open_sensors() -> Iterator[Sensors]:
    """Every card of the machine; none where neither vendor's library works."""
    with _nvidia() as nvidia, _amd() as amd:
        yield nvidia | amd


@contextmanager
def _nvidia() -> Iterator[Sensors]:
    import pynvml as nvml

    ask = partial(_answer, nvml.NVMLError)

    def read(card: Any) -> Reading:
        reasons = ask(lambda: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(card))
        return Reading(
            ask(lambda: nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_SM)),
            ask(lambda: nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_MEM)),
            ask(lambda: nvml.nvmlDeviceGetTemperature(card, nvml.NVML_TEMPERATURE_GPU)),
            ask(lambda: nvml.nvmlDeviceGetPowerUsage(card) / 1000),
            None if reasons is None else frozenset(name for bit, name in _NVML_REASONS.items() if reasons & bit),
            *_count_users(ask(lambda: [user.pid for user in nvml.nvmlDeviceGetComputeRunningProcesses(card)])),
        )

    def sensor(index: int) -> Sensors:
        card = nvml.nvmlDeviceGetHandleByIndex(index)
        pci = nvml.nvmlDeviceGetPciInfo(card)
        return {pci_address(pci.domain, pci.bus, pci.device): partial(read, card)}

    if not ask(lambda: nvml.nvmlInit() or True):
        yield {}
        return
    try:
        found = [ask(partial(sensor, index)) or {} for index in range(nvml.nvmlDeviceGetCount())]
        yield {address: reader for each in found for address, reader in each.items()}
    finally:
        nvml.nvmlShutdown()


@contextmanager
def _amd() -> Iterator[Sensors]:
    try:
        import amdsmi as smi  # comes with ROCm, and fails in several ways without it

        smi.amdsmi_init()
    except Exception:
        smi = None
    if smi is None:
        yield {}
        return
    ask = partial(_answer, smi.AmdSmiException)

    def read(card: Any) -> Reading:
        violations = ask(lambda: smi.amdsmi_get_violation_status(card))
        hotspot = smi.AmdSmiTemperatureType.HOTSPOT, smi.AmdSmiTemperatureMetric.CURRENT
        return Reading(
            ask(lambda: smi.amdsmi_get_clock_info(card, smi.AmdSmiClkType.GFX)["clk"]),
            ask(lambda: smi.amdsmi_get_clock_info(card, smi.AmdSmiClkType.MEM)["clk"]),
            ask(lambda: smi.amdsmi_get_temp_metric(card, *hotspot)),
            ask(lambda: smi.amdsmi_get_power_info(card).get("current_socket_power")),
            violations and frozenset(name for key, name in _AMD_REASONS.items() if violations.get(key) in (1, True)),
            *_count_users(ask(lambda: [user["pid"] for user in smi.amdsmi_get_gpu_process_list(card)])),
        )

    try:
        cards = smi.amdsmi_get_processor_handles()
        yield {smi.amdsmi_get_gpu_device_bdf(card).partition(".")[0].lower(): partial(read, card) for card in cards}
    finally:
        smi.amdsmi_shut_down()


def _count_users(pids: list[int] | None) -> tuple[int | None, bool]:
    return (None, False) if pids is None else (sum(pid != os.getpid() for pid in pids), os.getpid() in pids)


def _answer(refusal: type[Exception], question: Callable[[], Any]) -> Any:
    """Cards, drivers and containers each withhold different figures; amd-smi may answer "N/A"."""
    try:
        answer = question()
    except refusal:
        return None
    return None if answer == "N/A" else answer
