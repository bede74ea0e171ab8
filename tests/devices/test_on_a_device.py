"""Whole commands, with the model on a GPU or on its stand-in."""

import json
import re
import shlex
import sys

import pytest

from tests.cli.loop import FLAGS, ToolLoop
from tests.devices.estimate import assert_close
from tests.support.assets import scripted
from tests.support.cold import TOLERANCE, ColdModel
from tests.support.process import launch
from tests.support.sweeps import full_only, sweep

ESTIMATE = (sys.executable, "-m", "tests.devices.estimate")


def mib_on(name, text):
    found = re.search(rf"{name}\W+weights (\d+) MiB, KV (\d+) MiB, compute", text)
    return int(found[1]), int(found[2])


@pytest.mark.parametrize("memory", sweep(["hybrid"], ["hybrid", "attention", "sliding"]))
def test_doctor_passes_and_says_where_the_model_went(device, memory):
    result = device.run("doctor", scripted(memory), "-c", 4096, "-t", 1)
    assert result.returncode == 0, result.stdout + result.stderr
    assert min(mib_on(device.name, result.stdout)) > 0
    assert mib_on("CPU", result.stdout)[1] == 0
    assert re.search(r"take back +ok", result.stdout)
    assert "llama.cpp" not in result.stderr


@full_only
def test_verbose_shows_all_of_llama_cpps_log(device):
    assert "llama.cpp: print_info" in device.run("doctor", scripted(), "-c", 64, "-v").stderr


def test_devices_are_listed_and_an_unknown_one_is_refused(device):
    lines = device.run("serve", "--list-devices").stdout.splitlines()
    assert re.fullmatch(rf"{device.name}: .* \([\d,]+ MiB, [\d,]+ MiB free\)", lines[0])
    assert lines[-1].startswith("CPU: ")
    for flags in sweep([("-dev", "TPU0")], [("-dev", "TPU0"), ("-ot", "exps=TPU0")]):
        result = device.run("doctor", scripted(), *flags)
        assert re.search(f"names 'TPU0', but .* finds {device.name}", result.stderr)


CASES = {
    "plain": ("hybrid", ""),
    "some layers": ("attention", "-ngl 2 -c 8192 -b 4096"),
    "no flash attention": ("sliding", "-fa off -c 16384 -ub 1024 -b 768"),
    "recurrent": ("recurrent", "-c 4096 -ub 2560"),
    "experts": ("experts", "-ncmoe 3 -c 4096 -ub 512"),
    "rules": ("experts", "-ot exps=CPU -nkvo -c 4096"),
    "cache": ("experts", "-cmoe --moe-cache-mib 12 --moe-cache-cpu-share 0.5 -c 4096"),
    "needless cache": ("hybrid", "--moe-cache-mib 12 -c 4096"),
    "quantised": ("hybrid", "-ctv q8_0 -c 4096"),
}


@pytest.fixture(scope="module")
def loaded(device):
    lines = (f"{shlex.quote(str(scripted(model)))} {flags}" for model, flags in CASES.values())
    result = device.run(*lines, "-t", 1, program=ESTIMATE)
    assert result.returncode == 0, result.stderr
    return dict(zip(CASES, json.loads(result.stdout), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_the_estimate_is_within_a_tenth(device, loaded, case):
    assert set(loaded[case]["sizes"]) == {"CPU", device.name}
    assert_close(loaded[case]["sizes"])


def test_the_batch_and_its_pieces_are_llama_servers(loaded):
    cases = "plain", "some layers", "no flash attention", "recurrent"
    sizes = [(loaded[case]["batch_tokens"], loaded[case]["piece_tokens"]) for case in cases]
    assert sizes == [(2048, 512), (4096, 512), (768, 768), (2560, 2560)]


def test_experts_in_ram_are_cached_on_the_device(loaded):
    assert re.search(r"MoE cache size = 1[12]\..* 50% of the misses", loaded["cache"]["log"])
    assert loaded["needless cache"]["expert_cache_bytes"] == 0


def test_quantised_values_count_as_flash_attention_and_keep_their_stored_state(loaded):
    facts = loaded["quantised"]
    assert facts["flash_attention"] == "on"
    assert facts["fingerprint"] == facts["fingerprint_of_off"]


def test_a_model_too_large_for_the_device_leaves_experts_in_ram(device, loaded):
    free = re.search(r"([\d,]+) MiB free", device.run("serve", "--list-devices").stdout)[1]
    # What it takes with the experts of three layers in RAM, and room for those of one more.
    room_mib = sum(loaded["experts"]["sizes"][device.name][0]) // 2**20 + 8
    target = int(free.replace(",", "")) - room_mib
    flags = "-c", 4096, "-t", 1, "-np", 4, "-ub", 512, "--moe-cache-mib", 0, "--fit-target", target
    result = device.run("doctor", scripted("experts"), *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(f"of 5 layers, 5 on {device.name}; the experts of 2 layers", result.stderr)


def test_with_experts_in_ram_a_loop_reads_the_floor_after_a_restart(device, tmp_path):
    model, loop, at_floor = scripted("experts"), ToolLoop(0), []
    for _ in range(2):
        flags = *FLAGS, "--cpu-moe", "--moe-cache-mib", 12, "--spec-type", "none", *device.flags
        with launch(model, *flags, cache_dir=tmp_path, env=device.variables) as server:
            at_floor += [loop.play(server), loop.play(server)]
            assert server.stop() == 0
        assert "the experts of 4 layers in RAM" in server.log
        # The experts take 24 MiB, and the embeddings and the output 2 MiB each.
        assert mib_on("CPU", server.log) == (26, 0)
        assert 12 + 2 < mib_on(device.name, server.log)[0] < 24
    assert at_floor == [False, True, True, True]
    cold = ColdModel(model)
    assert cold.error(*loop.replies) < TOLERANCE
    cold.close()
