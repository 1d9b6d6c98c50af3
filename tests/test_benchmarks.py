"""Our side of every benchmark, at a tiny size."""

import importlib
import json
import re
import shutil
import sys

import jax
import pytest

from marsjax import cli
from marsjax.planning.tpu_targets import stand_in_tpus
from tests.support import tiny_research
from tests.support.commands import ROOT, run_script

TESTED = set()


def runs(name):
    """Marks a test as a run of this benchmark, whose name it is given."""
    TESTED.add(name)
    return pytest.mark.parametrize("name", [name])


@pytest.fixture
def run_main(name, monkeypatch, capsys):
    """Runs a benchmark in this process, with some of its globals replaced. Returns its lines."""
    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda: first)
    monkeypatch.setenv("GLIBC_TUNABLES", "")  # or it would start this process again

    def run(*arguments, **replaced):
        module = importlib.import_module(f"benchmarks.{name}")
        for key, value in replaced.items():
            monkeypatch.setattr(module, key, value)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        capsys.readouterr()
        module.main()
        return capsys.readouterr().out.splitlines()

    return run


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_every_benchmark_has_a_run_here():
    files = (ROOT / "benchmarks").glob("*.py")
    assert {file.stem for file in files if '"__main__"' in file.read_text()} == TESTED


@pytest.mark.slow
@runs("accelerator")
def test_the_accelerator_benchmark_passes_on_a_cpu_with_no_other_package(
    name, tmp_path, monkeypatch
):
    for package in (
        "tantivy",
        "google_crc32c",
        "xxhash",
        "trafilatura",
        "pypdfium2",
        "latex2sympy2_extended",
    ):
        (tmp_path / f"{package}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = run_script(f"benchmarks/{name}.py", timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    figures = json.loads(result.stdout.splitlines()[-1])
    errors = [row["error"] for row in figures["kernels"].values()]
    assert len(errors) == 8 and 0 < max(errors) < 1e-4
    assert figures["update"]["logprob_gap"] < 1e-4 and figures["decode"]["floor"] > 0
    assert 0 < figures["gradient"]["error"] < 1e-4 and figures["gradient"]["micro_batches"] > 1


@pytest.mark.slow
@runs("pipeline")
def test_segments_halve_the_decode_steps_of_a_trained_token(name):
    modes = "--mode=synchronous", "--mode=pipelined with segments"
    result = run_script(f"benchmarks/{name}.py", *modes, "--updates=2", timeout=900)
    assert result.returncode == 0, result.stderr[-3000:]
    figures = json.loads(result.stdout.splitlines()[-1])
    plain, segmented = figures["synchronous"], figures["pipelined with segments"]
    assert segmented["decode_steps"] < plain["decode_steps"] / 2
    assert segmented["prefilled_again"] > 0 == plain["prefilled_again"]


@pytest.mark.slow
@runs("host")
def test_the_host_keeps_and_writes_little_more_than_the_routes(name, smollm):
    flags = "--only=marsrl_30b", "--scales=0.01", "--warm_up=1", "--updates=1"
    result = run_script(f"benchmarks/{name}.py", *flags, timeout=900)
    assert result.returncode == 0, result.stderr[-3000:]
    figures = json.loads(result.stdout.splitlines()[-1])["marsrl_30b"]["0.01"]
    assert 0 < figures["sigterm_bytes"] / figures["sigterm_tokens"] < 330
    assert 0 < figures["metadata_bytes"] < 1e5 and figures["device_seconds"] > 100


@pytest.mark.slow
@pytest.mark.torch
@runs("against_transformers")
def test_a_models_greedy_replies_are_held_against_transformers(run_main):
    *_, last = run_main("random:layers=2,hidden=16,recurrent=1,thinks=1", "--tokens=5")
    figures = json.loads(last)
    assert [each["equal_tokens"] for each in figures.values()] == [5, 5]
    assert all(each["largest_logprob_gap"] < 1e-4 for each in figures.values())


@pytest.mark.slow
@runs("context")
def test_only_layers_with_full_attention_grow_with_the_context(run_main):
    sizes = {"num_hidden_layers": 4, "max_position_embeddings": 4096}
    *_, shares = run_main("--contexts", 1024, 2048, SIZES=sizes, REPEATS=0)
    caches = {name: each["cache"] for name, each in json.loads(shares).items()}
    assert caches == {"full": 1, "recurrent": 0.25, "windowed": 0.25}


@pytest.mark.slow
@runs("structured")
def test_free_and_structured_replies_are_timed_at_one_length(run_main):
    *_, last = run_main(
        "--model=random:layers=1,hidden=16", "--requests=2", "--tokens=4", "--rounds=1"
    )
    speeds = json.loads(last)["tokens_a_second"]
    assert len(speeds) == 3 and min(speeds.values()) > 0


@pytest.mark.slow
@runs("peers")
@pytest.mark.parametrize("model", [[], ["--hybrid"]], ids=["smollm", "hybrid"])
def test_our_trainer_takes_the_peers_steps_with_replies_at_full_length(run_main, smollm, model):
    flags = "--trainers=marsjax", "--layers=1", "--steps=2", "--set=marsjax.row_lengths=64"
    narrow = importlib.import_module("benchmarks.peers").HYBRID | {
        "hidden_size": 32,
        "intermediate_size": 32,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    }
    sizes = {"SHAPES": {"short": (16, 2)}, "HYBRID": narrow}
    *_, line, ratios = run_main(*flags, *model, "--shapes=short", **sizes)
    assert re.match(r"short marsjax +step .* seconds/update", line)
    assert json.loads(ratios) == {"short": {}}


@pytest.mark.slow
@runs("warm_start")
def test_the_warm_start_is_timed(run_main, tmp_path):
    said = {"user": "Numbers 1 2 3 4 Target 7", "assistant": "Pick 1 2 4"}
    messages = [{"role": role, "content": text} for role, text in said.items()]
    chats = write_rows(tmp_path / "chats.jsonl", {"messages": messages})
    small = "--model=random:layers=1,hidden=16", "--train_data=arithmetic:3", "--row_lengths=80"
    steps = f"--warm_start={chats}", "--warm_start_steps=20", "--warm_start_batch=2"
    figures = json.loads(run_main(*small, *steps)[-1])
    # Two chats of 13 inputs and 5 targets; a layer has 13 squares of 16, and there are 512 tokens.
    flops = 6 * 2 * (13 * 13 * 16**2 + 5 * 512 * 16)
    assert figures["gflops_per_second"] * figures["seconds"] == pytest.approx(flops / 1e9)


@pytest.mark.slow
@runs("update")
def test_each_part_of_the_updates_benchmark(run_main):
    lines = run_main(
        MODEL="tiny",
        SHAPES={"short": (4, 2)},
        SETTINGS={"marsjax": {"short": {"row_lengths": 64}}},
        MATRIX_SIZE=64,
        PACKED_UPDATES=1,
        LOSS_HIDDEN_SIZE=8,
        LOSS_VOCAB=64,
    )
    counts = {"useful GFLOP/s": 1, "shards: rows are": 3, "masked: fused": 4, "temporaries of": 3}
    assert {words: sum(words in line for line in lines) for words in counts} == counts


@pytest.mark.slow
@runs("endpoint")
def test_the_endpoint_and_its_control_sample_the_same_tokens(run_main):
    model = "--model=random:layers=1,hidden=16"
    lines = run_main(model, "--rounds=1", REPLY_TOKENS=4, MANY_AGENTS=2)
    assert re.fullmatch(r"2 workers start in .* Each has [1-9]\d* MB of its own.*", lines[-2])
    direct, served = re.findall(r"(\d+) tokens", lines[0])
    assert direct == served != "0" and float(lines[-1].removeprefix("logprob_gap")) < 1e-4


@pytest.mark.slow
@runs("long_run")
def test_a_long_run_compiles_nothing_after_its_first_step(run_main, tmp_path):
    try:
        lines = run_main("--flagfile=smoke", "--steps=2", "--eval_data=", f"--run_dir={tmp_path}")
    finally:
        jax.monitoring.clear_event_listeners()
    assert json.loads(lines[-1])["compiled_after_step"].keys() <= {"0"}


@pytest.mark.slow
@runs("shuffled_notes")
def test_notes_are_shuffled_between_questions(run_main, tmp_path, monkeypatch):
    monkeypatch.setattr("marsjax.systems.research.prompts.read_move", tiny_research.read_move)
    training = *tiny_research.WITH_SEARCH, "--steps=1", f"--run_dir={tmp_path}/run"
    assert cli.main(["train", *training]) == 0
    rows = ({"question": f"What is {number}?", "answer": "1"} for number in range(16))
    flags = f"--run_dir={tmp_path}/run", f"--eval_data={write_rows(tmp_path / 'q.jsonl', *rows)}"
    written, swapped = {}, {}
    lines = run_main(*flags, "--eval_temperature=1", WRITTEN=written, SWAPPED=swapped)
    figures = json.loads(lines[-1])
    assert figures["own"]["n"] == figures["shuffled"]["n"] == 16
    assert swapped != written and sorted(swapped.values()) == sorted(written.values())


@pytest.mark.slow
@runs("curves")
def test_our_learning_curve_is_drawn_beside_the_stored_one_of_trl(run_main, tmp_path):
    stored = json.loads((ROOT / "docs/curves.json").read_text())
    for run in stored["runs"]["trl"]:
        run.update({name: run[name][:2] for name in ("reward", "length", "seconds")})
    (tmp_path / "curves.json").write_text(json.dumps(stored))
    small = {"DOCS": tmp_path, "WINDOW": 2, "HELD_OUT_TASKS": 16}
    figures = json.loads(run_main("--trainers=marsjax", "--seeds=1", "--updates=2", **small)[-1])
    [distance] = figures["points_outside_trls_range"]
    assert abs(distance) < 10 and (tmp_path / "curves.svg").exists()


@pytest.mark.slow
@runs("evidence")
def test_the_evidence_is_drawn_again_from_its_committed_figures(run_main, tmp_path):
    (tmp_path / "evidence").mkdir()
    for file in ("evidence.md", "evidence/results.jsonl"):
        shutil.copy(ROOT / "docs" / file, tmp_path / file)
    run_main(DOCS=tmp_path)
    drawn, committed = (
        {file.name for file in (docs / "evidence").iterdir()} for docs in (tmp_path, ROOT / "docs")
    )
    assert drawn == committed


@runs("loss")
def test_the_losss_products_are_counted_without_a_compiler(run_main):
    def lowered_figures(traced):
        assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()
        return {"temporaries_gib": 0, "outputs_gib": 0}

    flags = "--chips=v6e", "--tokens=512", "--hidden=128", "--vocab=2048", "--no-plain"
    lines = run_main(*flags, compile_only_tpus=stand_in_tpus, compiled_figures=lowered_figures)
    assert json.loads(lines[-1])["v6e"]["products"] == 4


@runs("replicas")
def test_the_replicas_balance_is_simulated(run_main):
    [figures] = json.loads(run_main("--only=gpu, h100", "--resolution=16")[-1]).values()
    assert all(1 <= each["busiest_over_mean"] < 2 for each in figures.values())


@pytest.mark.slow
@pytest.mark.torch
@runs("transformers_generate")
def test_transformers_decoding_is_timed(name, capsys):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 64, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    config = {"model_type": "qwen3", **sizes, **heads}
    importlib.import_module(f"benchmarks.{name}").main(config, 4, 2)
    figures = json.loads(capsys.readouterr().out)
    assert figures["replies"] == 2 and figures["tokens_per_second"] > 0


@pytest.mark.slow
@runs("math_grader")
def test_both_maths_graders_are_scored(run_main, tmp_path):
    case = {"kind": "plain", "response": "\\boxed{2}", "reference": "2", "correct": True}
    solution = {"ground_truth": "A: 2", "model": {"solution": "A: 3", "is_correct": False}}
    files = write_rows(tmp_path / "cases", case), write_rows(tmp_path / "gsm8k", solution)
    scores = [json.loads(line) for line in run_main(*files)[:3]]
    assert [row["kind"] for row in scores] == ["plain", "all cases", "GSM8K"]
    assert all(row["marsjax"]["right"] == row["Math-Verify"]["right"] == 1 for row in scores)


@runs("qa_agreement")
def test_the_rule_graders_are_held_against_verdicts(run_main, tmp_path):
    tasks = write_rows(tmp_path / "tasks.jsonl", {"question": "Who?", "answer": ["Ada Lovelace"]})
    verdicts = tmp_path / "verdicts.tsv"
    verdicts.write_text("Question\tModel answer\tAcceptable?\nWho?\tLovelace\tYes\n")
    assert [json.loads(line)["agreement"] for line in run_main(verdicts, tasks)] == [0, 1]


@runs("search")
def test_the_index_is_timed_and_its_recall_is_counted(run_main, tmp_path):
    assert json.loads(run_main("scale", "--passages=50")[-1])["passages"] == 50
    facts = [["Otter", 0], ["Absent", 0]]
    task = {"question": "What do otters eat?", "answer": "fish", "supporting_facts": facts}
    tasks = write_rows(tmp_path / "tasks.jsonl", task)
    corpus = write_rows(tmp_path / "corpus.jsonl", {"title": "Otter", "text": "Otters eat fish."})
    assert json.loads(run_main("recall", tasks, corpus)[-1])["recall_at_10"] == 0.5


@runs("tasks")
def test_each_format_of_tasks_is_loaded(run_main):
    figures = json.loads(run_main("--rows=20")[-1])
    assert [row["tasks"] for row in figures.values()] == [20] * 4
