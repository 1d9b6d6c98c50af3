"""Each recipe's own programs, compiled for TPUs, and lowered for them and CUDA. Nothing is run."""

import base64
import itertools
import json
import re

import jax
import pytest

from marsjax import MarsjaxError
from marsjax.commands import plan
from marsjax.core.model.decoder import weight_shapes
from marsjax.models.source import open_model_spec
from marsjax.planning import estimates
from marsjax.planning.jaxprs import KernelMemory, kernel_memory
from marsjax.planning.programs import lower_programs
from marsjax.planning.tpu_targets import parse_topology, stand_in_tpus
from marsjax.startup.tracing import gradient, largest_programs, masked_programs
from tests.support.commands import needs_tpu_compiler, run_script
from tests.support.recipes import gemma4_flags, plan_of


def spec_of(flags, devices):
    return plan_of(flags, jax.devices()[:devices])[1]


def assert_tpu_kernels(name, gradient, decode):
    for kernel in ("logprobs_forward", "logprobs_backward", "tree_attention_backward"):
        assert kernel in gradient
    assert ("paged_attention" in decode) == (name != "quickstart")


@pytest.mark.slow
@pytest.mark.recipes
@needs_tpu_compiler
@pytest.mark.parametrize(
    ("name", "topology"),
    [
        ("marsrl_30b", "v5p:4x4x4"),
        ("mars_8b", "v6e:4x8"),
        ("marsrl_4b", "v4-32"),
        ("marsrl_4b", "v6e-16"),
        ("quickstart", "v5e:2x2"),
    ],
)
def test_two_layers_of_each_recipe_compile(name, topology, recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_OPTIMIZATION_LEVEL", "O1")  # less tuning, in less time
    flags, output = recipe(name, num_hidden_layers=2), tmp_path / "plan.json"
    target = f"--topology={topology}", f"--output={output}", "--groups_per_update=8"
    result = run_script("launch/plan.py", *flags, *target, timeout=1400, optimized=True)
    assert result.returncode == 0 and "It fits" in result.stdout, result.stderr[-3000:]
    programs = json.loads(output.read_text())["programs"]
    gradient, decode = (" ".join(programs[each]["kernels"]) for each in ("gradient", "decode"))
    assert_tpu_kernels(name, gradient, decode)
    assert "ragged-dot" not in decode + gradient  # the experts go through their tiled kernel

    # A gathered matrix would have the hidden size beside one of its other axes, or a share of it.
    model = open_model_spec(str(tmp_path / "config.json")).config
    others = {size for shape in weight_shapes(model).values() for size in shape[-2:] if size > 256}
    shares = {size // n for size in others for n in (1, 2, 4, 8) if size // n > 256}

    def gathers_weights(program):
        shapes = programs[program]["gathered_shapes"]
        return any(model.hidden_size in s[-2:] and set(s[-2:]) <= shares for s in shapes if s[1:])

    assert gathers_weights("gradient") and not gathers_weights("decode")


def test_the_30b_recipe_is_refused_on_four_small_chips(recipe):
    result = run_script("launch/plan.py", *recipe("marsrl_30b"), "--topology=v5e:2x2")
    assert result.returncode == 1
    assert "114 GiB on each of 4 devices, which have 16; use more devices" in result.stderr


@pytest.mark.parametrize(
    ("name", "devices"), [("gpu", 1), ("marsrl_30b", 8), ("mars_8b", 8), ("mars_8b_lora", 1)]
)
def test_every_program_lowers_for_cuda(name, devices, recipe, monkeypatch):
    monkeypatch.setattr("marsjax.devices.mesh.platform", lambda mesh: "gpu")
    spec = spec_of([*recipe(name), "--kl_weight=0.1"], devices)
    assert spec.learner.dtype == "bfloat16"
    programs = largest_programs(spec, mini_batches=2)
    assert len(programs) == 7
    length = spec.row_lengths[-1]
    for program in programs.values():
        text = program.lower(lowering_platforms=("cuda",)).as_text()
        assert "tpu_custom_call" not in text and f"{length}x{length}x" not in text


def on_tpus(flags, topology):
    return plan_of(flags, stand_in_tpus(topology))[1]


SLICES = ["v5e:8x16", "v5p-128", "v6e-64", "tpu7x-128"]


@pytest.mark.parametrize(
    ("name", "topology"),
    [
        *itertools.product(["marsrl_30b"], SLICES),
        ("mars_8b", "v6e-32"),
        ("marsrl_4b", "v4-32"),
        ("marsrl_4b", "v6e-16"),
        ("mars_8b_lora", "v5p-8"),
        ("quickstart", "v5e:2x2"),
    ],
)
def test_every_program_lowers_and_its_kernels_fit_the_chip(name, topology, recipe):
    """As far as JAX goes without the TPU compiler: each kernel becomes a Mosaic module."""
    spec = on_tpus([*recipe(name, num_hidden_layers=2), "--kl_weight=0.1"], topology)
    assert_lowers_with_kernels_that_fit(name, spec)


def test_so_do_a_recurrent_layer_and_heads_of_256(recipe):
    flags = recipe("marsrl_qwen35_35b", num_hidden_layers=2, full_attention_interval=2)
    assert_lowers_with_kernels_that_fit("marsrl_qwen35_35b", on_tpus(flags, "v5p-128"))


def test_so_do_a_window_and_heads_of_512(tmp_path):
    spec = on_tpus(gemma4_flags(tmp_path, num_hidden_layers=2), "v5p-64")
    assert [kernel.backend for kernel in spec.sampler.attention_kernels.values()] == ["pallas"] * 2
    assert_lowers_with_kernels_that_fit("gemma4", spec)


@pytest.mark.parametrize("topology", ["v4-32", "v6e-16"])
def test_so_do_the_programs_of_structured_replies(topology, recipe):
    spec = on_tpus(recipe("marsrl_4b", num_hidden_layers=1), topology)
    *_, predict, draw = masked_programs(spec.sampler)
    learn = gradient(spec, spec.row_lengths[-1], with_old_logp=False, masks=128)
    texts = [each.lower(lowering_platforms=("tpu",)).as_text() for each in (predict, draw, learn)]
    assert_tpu_kernels("marsrl_4b", texts[2], texts[0])
    assert all(0 < each.fullness <= 1 for each in kernel_memory(learn, spec.learner.mesh).values())


def assert_lowers_with_kernels_that_fit(name, spec):
    programs = lower_programs(spec, mini_batches=2)
    assert len(programs) == 7
    kernels = {label: " ".join(program["kernels"]) for label, program in programs.items()}
    assert_tpu_kernels(name, kernels["gradient"], kernels["decode"])
    assert "logprobs_forward" in kernels["score"]
    for program in programs.values():
        assert set(program["kernels"]) <= program["fast_memory_bytes"].keys()
        for kernel, sizes in program["fast_memory_bytes"].items():
            assert 0 < KernelMemory(**sizes).fullness <= 1, kernel


def test_plan_gives_up_keeping_attentions_output_as_a_run_would(monkeypatch, capsys):
    tried = []

    def too_large_if_kept(spec, *_):
        tried.append(spec.learner.keeps_attention)
        programs = lower_programs(spec, mini_batches=1)
        programs["gradient"]["least_peak_gib"] += 100 * tried[-1]
        return programs

    target = plan.target_of("v5e:1x1")._replace(has_compiler=False)
    monkeypatch.setattr(plan, "target_of", lambda _: target)
    monkeypatch.setattr(plan, "lower_programs", too_large_if_kept)
    plan.run(plan.PARSER.config_from_flags(["--flagfile=smoke", "--remat", "--topology=v5e:1x1"]))
    assert tried == [True, False] and "nothing that was counted is over" in capsys.readouterr().out


def test_an_8_bit_cache_lowers_for_tpu(recipe):
    spec = on_tpus([*recipe("gpu", num_hidden_layers=1), "--kv_cache_dtype=float8"], "v6e-1")
    decode = largest_programs(spec, 1)["decode"].lower(lowering_platforms=("tpu",)).as_text()
    assert "paged_attention" in decode and "f8E4M3FN" in decode


def test_each_kernel_of_packed_attention_has_an_axis_for_a_chips_two_cores(recipe):
    spec = on_tpus(recipe("marsrl_4b", num_hidden_layers=1), "v5p-8")
    text = largest_programs(spec, 1)["gradient"].lower(lowering_platforms=("tpu",)).as_text()
    calls = [line for line in text.splitlines() if 'kernel_name = "tree_attention' in line]
    bodies = [base64.b64decode(re.search(r"body\\22: ?\\22([^\\]+)", call)[1]) for call in calls]
    assert len(bodies) >= 2 and all(b"dimension_semantics<parallel>" in body for body in bodies)


def test_an_8_bit_cache_doubles_the_room_and_turns_importance_weights_on(recipe, monkeypatch):
    monkeypatch.setattr("marsjax.devices.mesh.platform", lambda mesh: "gpu")
    monkeypatch.setattr("marsjax.startup.spec.device_memory", lambda devices: 70e9)
    wide, narrow, unweighted = (
        spec_of([*recipe("gpu"), *flags.split()], 1)
        for flags in ("", "--kv_cache_dtype=float8", "--importance_cap=0 --kv_cache_dtype=float8")
    )
    assert narrow.sampler.shapes.pages == pytest.approx(2 * wide.sampler.shapes.pages, abs=2)
    caps = [each.learner.objective.importance_cap for each in (wide, narrow, unweighted)]
    assert caps == [0, 2, 0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("v6e:4x8", ("v6e", "4x8")),
        ("v6e-32", ("v6e", "4x8")),
        ("v5litepod-4", ("v5e", "2x2")),
        ("v4-32", ("v4", "2x2x4")),
        ("V5p-128", ("v5p", "4x4x4")),
        ("tpu7x-128", ("tpu7x", "4x4x4")),
    ],
)
def test_clouds_names(name, expected):
    assert parse_topology(name) == expected


@pytest.mark.parametrize("name", ["", "h100", "v6e-3", "v6e:4x4x4", "v4:2x2", "v3-8"])
def test_an_unknown_topology_is_refused(name):
    with pytest.raises(MarsjaxError, match="--topology="):
        parse_topology(name)


def test_estimates_worked_by_hand():
    spec = spec_of(["--flagfile=smoke"], 1)
    work = estimates.learner_work(spec, [estimates.Lengths(10, [4, 6])])
    # Two layers of four heads of size 8; two blocks of 128; forward, kept, and 2.5 backward.
    assert work.useful_attention == 3 * 256 * (50 + 4 * 12 + 6 * 13)
    assert work.executed_attention == 3.5 * 256 * 2 * 128**2


def test_the_cache_takes_the_memory_that_is_left(recipe, monkeypatch):
    def cache_bytes(memory):
        monkeypatch.setattr("marsjax.startup.spec.device_memory", lambda devices: memory)
        spec = spec_of(recipe("gpu"), 1)
        shapes, held = spec.sampler.shapes, spec.memory
        used = shapes.pages * shapes.page_size * held.cache_token
        assert 0.9 * memory < used + held.state + held.sampler_weights < memory
        return used

    assert cache_bytes(70e9) - cache_bytes(60e9) == pytest.approx(9.7e9, rel=0.01)
    with pytest.raises(MarsjaxError, match="use more devices"):
        cache_bytes(24e9)


def test_the_lora_recipes_memory_on_an_80_gb_card(recipe, monkeypatch):
    monkeypatch.setattr("marsjax.devices.mesh.platform", lambda mesh: "gpu")
    monkeypatch.setattr("marsjax.startup.spec.device_memory", lambda devices: 0.92 * 79 * 2**30)
    spec = spec_of(recipe("mars_8b_lora"), 1)
    held, shapes = spec.memory, spec.sampler.shapes
    gib = [round(size / 2**30, 1) for size in (held.frozen, held.state, held.gradient)]
    assert gib == [15.3, 1.0, 0.3] and held.cache_token == 144 * 2**10
    assert shapes.pages // shapes.pages_per_sequence == 12
    with pytest.raises(MarsjaxError, match="--lora_rank"):
        spec_of([*recipe("mars_8b_lora"), "--lora_rank=0"], 1)
