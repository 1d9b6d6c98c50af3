"""The recipes' programs, compiled for GPUs by XLA's own GPU compiler and ptxas. Nothing is run."""

import json
import re

import jax
import pytest

from marsjax.core.model.lora import trainable
from marsjax.core.sampler.programs import abstract_cache, abstract_predicted
from marsjax.devices import mesh as meshes
from marsjax.planning import gpu_targets, hlo, traffic
from marsjax.startup.compilation import tune_compiler
from marsjax.startup.tracing import gradient, largest_programs, masked_programs
from tests.support.commands import ROOT, run_script
from tests.support.recipes import device_bytes, gemma4_flags, plan_of

pytestmark = [
    pytest.mark.hopper,
    pytest.mark.gpu_compiler,
    pytest.mark.slow,
    pytest.mark.usefixtures("gpu_compiler"),
]

WITH_WEIGHTS = {"rli,oi->rlo", "rlo,oi->rli", "rlo,rli->oi", "rli,rlo->io"}


@pytest.fixture(autouse=True)
def _as_a_run_compiles(gpu_compiler):
    changed = "jax_disable_most_optimizations", "jax_compiler_enable_remat_pass"
    before = {name: jax.config.values[name] for name in changed}
    jax.config.update("jax_disable_most_optimizations", False)
    tune_compiler(gpu_targets.compile_only_gpus("h100:1"))
    yield
    for name, value in before.items():
        jax.config.update(name, value)


def compiled(traced):
    return traced.lower().compile(gpu_targets.COMPILER_OPTIONS)


def on_h100s(flags, count):
    config, spec = plan_of(flags, gpu_targets.compile_only_gpus(f"h100:{count}"))
    return config, spec, largest_programs(spec, config.learner.mini_batches)


def kernels_of(module):
    return {each.mosaic_kernel for each in module.instructions()} - {None}


def assert_decoding_is_lean(module, spec):
    instructions = list(module.instructions())
    in_layers = [each for each in instructions if "apply_layer" in each.scopes]
    assert in_layers and not [each.name for each in in_layers if each.waits_for_host]
    assert not [each.name for each in instructions if ".remat" in each.name]
    joined = [each.results[0].shape for each in instructions if each.opcode == "concatenate"]
    hidden = spec.sampler.model.hidden_size
    assert not [shape for shape in joined if len(shape) == 2 and min(shape) >= hidden]  # weights
    # A bfloat16 scatter whose indices may repeat is a loop of compare-and-swap.
    writes = [each for each in in_layers if each.opcode == "scatter"]
    assert len(writes) == spec.sampler.model.layers
    assert all("unique_indices=true" in each.attributes for each in writes)


@pytest.mark.parametrize("count", [1, 8])
def test_every_program_keeps_its_shardings_and_its_memory(count, recipe):
    # A cache as large as at full depth, which is what made XLA rematerialise.
    flags = [*recipe("gpu", num_hidden_layers=2), "--cache_tokens=8300000", "--kl_weight=0.1"]
    _, spec, traced = on_h100s(flags, count)
    master, cache = trainable(spec.learner.weights), abstract_cache(spec.sampler)
    donated = {
        "gradient": master,
        "step": (master, master, master),
        **dict.fromkeys(("prefill", "copy", "decode"), cache),
    }
    modules, replicated = {}, meshes.replicated(spec.learner.mesh)
    assert len(traced) == 7
    for name, program in traced.items():
        program = compiled(program)
        modules[name] = hlo.Module(program.as_text())
        kept = jax.tree.leaves(spec.sampler.weights if name == "refresh" else donated.get(name))
        outputs = zip(
            *map(jax.tree.leaves, (program.output_shardings, program.out_info)), strict=True
        )
        for index, (sharding, array) in enumerate(outputs):
            wanted = kept[index].sharding if index < len(kept) else replicated
            assert sharding.is_equivalent_to(wanted, array.ndim), (name, index)
        assert program.memory_analysis().alias_size_in_bytes >= device_bytes(donated.get(name)), (
            name
        )

    assert_decoding_is_lean(modules["decode"], spec)
    assert kernels_of(modules["decode"]) == kernels_of(modules["prefill"]) == {"paged_attention"}
    assert kernels_of(modules["score"]) == {"tree_attention_forward"}
    assert {"tree_attention_dq", "tree_attention_dkv"} < kernels_of(modules["gradient"])
    # Scores reach memory only through a product of XLA's, and every one of those has a weight.
    for name in ("prefill", "gradient"):
        scopes = {scope for each in modules[name].instructions() for scope in each.scopes}
        assert set() < {scope.split(":")[-1] for scope in scopes if "->" in scope} <= WITH_WEIGHTS


def test_an_adapter_for_each_role_compiles_with_a_frozen_role_and_gspo(recipe):
    roles = "--lora_rank=32", "--adapter_per_role", "--frozen_roles=corrector"
    objective = "--policy_loss=gspo", "--mini_batches=2", "--importance_mask=0.5,2"
    _, spec, traced = on_h100s([*recipe("gpu", num_hidden_layers=2), *roles, *objective], 1)
    assert spec.learner.weights["layers.mlp.up.lora_a"].shape[1] == 3 * 32
    modules = {name: hlo.Module(compiled(program).as_text()) for name, program in traced.items()}
    assert_decoding_is_lean(modules["decode"], spec)
    assert kernels_of(modules["decode"]) == kernels_of(modules["prefill"]) == {"paged_attention"}
    assert {"tree_attention_dq", "tree_attention_dkv"} < kernels_of(modules["gradient"])


def test_structured_replies_compile_and_the_learner_never_holds_their_logits(recipe):
    flags = [*recipe("gpu", num_hidden_layers=1), "--mesh=fsdp=4,tensor=2"]
    _, spec = plan_of(flags, gpu_targets.compile_only_gpus("h100:8"))
    *_, predict, draw = masked_programs(spec.sampler)
    predict, draw = compiled(predict), compiled(draw)
    assert predict.memory_analysis().alias_size_in_bytes >= device_bytes(
        abstract_cache(spec.sampler)
    )
    assert_decoding_is_lean(hlo.Module(predict.as_text()), spec)
    logits = abstract_predicted(spec.sampler, spec.sampler.shapes.slot_buckets[-1]).logits
    assert draw.memory_analysis().temp_size_in_bytes < 3 * device_bytes(logits)

    length = spec.row_lengths[-1]
    learn = compiled(gradient(spec, length, with_old_logp=False, masks=128))
    assert learn.memory_analysis().temp_size_in_bytes < 4 * length * spec.learner.vocab_size / 2


def test_decoding_at_full_depth_moves_little_but_the_weights_and_the_cache(recipe):
    config, spec, traced = on_h100s(recipe("gpu"), 1)
    module = hlo.Module(compiled(traced["decode"]).as_text())
    load = traffic.typical_loads(spec, config.system)["decode"]
    assert load.least < load.bytes_moved(module) < 1.15 * load.least
    assert_decoding_is_lean(module, spec)


@pytest.mark.parametrize("kind", ["recurrent", "window"])
def test_decoding_copies_no_pool_of_states_or_windows(kind, recipe, tmp_path):
    if kind == "recurrent":
        flags = recipe("marsrl_qwen35_9b", num_hidden_layers=2, full_attention_interval=2)
    else:
        flags = gemma4_flags(tmp_path, num_hidden_layers=2)
    config, spec, traced = on_h100s(flags, 8)
    program = compiled(traced["decode"])
    pool = device_bytes(abstract_cache(spec.sampler)[0])
    module, load = (
        hlo.Module(program.as_text()),
        traffic.typical_loads(spec, config.system)["decode"],
    )
    assert kernels_of(module) == {"paged_attention"}
    assert not [
        each.name
        for each in module.instructions()
        if each.opcode == "copy" and each.bytes > pool / 2
    ]
    assert load.least < load.bytes_moved(module) < 2 * load.least


def test_two_layers_of_the_30b_model_form_no_array_for_every_expert(recipe):
    flags = [*recipe("marsrl_30b", num_hidden_layers=2), "--mesh=auto"]
    _, spec, traced = on_h100s(flags, 1)
    model = spec.learner.model
    for name, tokens in (("gradient", 16_384), ("prefill", 2048), ("decode", 64)):
        module = hlo.Module(compiled(traced[name]).as_text())
        assert "grouped_product" in kernels_of(module)
        rows = tokens * model.experts_per_token
        shapes = {array.shape for each in module.instructions() for array in each.results}
        assert (rows, model.hidden_size) in shapes
        wide = [s for s in shapes if {model.hidden_size, model.expert_size} & set(s)]
        assert not [s for s in wide if {rows, model.experts} < set(s) or rows * model.experts in s]


def compile_kernels(monkeypatch, most_spilled_bytes, card, *head_dims):
    """Returns each kernel's shared memory in KiB. That and its registers must fit the card."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "false")  # or ptxas may say nothing
    result = run_script(
        "tests/support/gpu_kernels.py", card, *head_dims, timeout=900, optimized=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    report = result.stdout + result.stderr
    spills = [int(size) for size in re.findall(r"(\d+) bytes spill stores", report)]
    assert max(spills) <= most_spilled_bytes and "serialized" not in report, report
    kib = json.loads(re.findall(r"^\{.*\}$", result.stdout, re.MULTILINE)[-1])
    assert max(kib.values()) <= gpu_targets.CARDS[card].shared_memory_kib - 1
    return kib


@pytest.mark.parametrize("card", ["h100", "b200", "a100", "l4"])
def test_every_kernel_compiles_and_fits_the_cards_registers_and_shared_memory(card, monkeypatch):
    # mma holds its operands in registers, and the gradient at heads of 128 has a few too many.
    kib = compile_kernels(monkeypatch, 0 if card == "h100" else 256, card)
    assert len(kib) == 6
    if card == "h100":  # two blocks of threads share a multiprocessor
        assert kib["paged_attention"] <= gpu_targets.CARDS[card].shared_memory_kib // 2 - 1


def test_attention_with_wide_heads_and_a_window_fits_an_h100(monkeypatch):
    assert len(compile_kernels(monkeypatch, 320, "h100", "256", "512")) == 4


@pytest.mark.parametrize("remat", ["--noremat", "--remat"])
def test_the_gradient_runs_attentions_forward_pass_once_and_exchanges_no_activations(remat, recipe):
    flags = *recipe("gpu", num_hidden_layers=2), remat, "--mesh=tensor=2"
    _, spec, traced = on_h100s(flags, 2)
    assert spec.learner.keeps_attention == (remat == "--remat")
    module = hlo.Module(compiled(traced["gradient"]).as_text())
    launches = [each.mosaic_kernel for each in module.instructions() if each.mosaic_kernel]
    assert sorted(launches) == [f"tree_attention_{name}" for name in ("dkv", "dq", "forward")]
    assert not [each.name for each in module.instructions() if "all-to-all" in each.opcode]


def test_a_deterministic_gradient_has_no_atomic_sums(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to={tmp_path} --xla_dump_hlo_module_re=gradient")
    flags = *recipe("gpu", num_hidden_layers=1), "--topology=h100:1", "--deterministic"
    result = run_script("launch/plan.py", *flags, "--compilation_cache=none", optimized=True)
    assert result.returncode == 0, result.stderr[-3000:]
    [text] = tmp_path.glob("*add_gradient*gpu_after_optimizations.txt")
    instructions = list(hlo.Module(text.read_text()).instructions())
    sums = [each for each in instructions if each.opcode == "scatter" and each.bytes > 2**20]
    assert instructions and all("unique_indices=true" in each.attributes for each in sums)


@pytest.mark.parametrize("topology", ["h200:1", "a100:2"])
def test_plan_prints_and_writes_a_gpus_figures(topology, recipe, tmp_path):
    flags = *recipe("gpu", num_hidden_layers=1), f"--output={tmp_path / 'plan.json'}"
    result = run_script("launch/plan.py", *flags, f"--topology={topology}", optimized=True)
    assert result.returncode == 0 and "It fits" in result.stdout, result.stderr[-3000:]
    figures = json.loads((tmp_path / "plan.json").read_text())
    programs = figures["programs"]
    assert programs["decode"]["kernels"] == ["paged_attention"]  # one layer's prefill needs none
    assert len(programs["gradient"]["kernels"]) == 3
    for name, each in programs.items():
        assert each["moved_gib"] > 0.99 * each["least_moved_gib"] > 0, name
    update = figures["sampling_seconds"] + figures["learning_seconds"]
    assert figures["chip_hours"] == pytest.approx(int(topology[-1]) * 500 * update / 3600)
    assert figures["sampling_parts_seconds"]["prefill_again"] > 0


def test_plan_refuses_a_model_that_one_card_cannot_train(recipe):
    result = run_script("launch/plan.py", *recipe("mars_8b"), "--mesh=auto", "--topology=h100:1")
    assert result.returncode == 1 and "which have 73; use more devices" in result.stderr
