"""What many scripts need."""

import contextlib
import dataclasses

from etils import epath

from marsjax import Task
from marsjax.evaluation.evaluator import Evaluator
from marsjax.evaluation.samples import missing_samples, wanted_samples
from marsjax.evaluation.scores import score_file
from marsjax.rollout.driver import Driver
from marsjax.rollout.scripted import ScriptedSampler
from marsjax.store.evaluation_folder import EvaluationFolder

TASK = Task("What is 2 + 2?", ("4",))


def first_word(text, answers):
    """A grader for scripts."""
    return text.split()[0] in answers


def user(text):
    return {"role": "user", "content": text}


def roll_out_until_update(pipeline, sampler):
    """The rollout phase of `training/loop.py`, with no saving."""
    while not pipeline.update_due:
        pipeline.admit()
        while not pipeline.wait_for_tools():
            pass
        chunk = sampler.dispatch(pipeline.may_start_replies)
        pipeline.deliver()
        pipeline.add(sampler.collect(chunk))


def evaluate_scripted(system, tasks, script, path, samples=1):
    """Returns the tasks' scores, and how many requests the folder at `path` did not spare."""
    sampler = ScriptedSampler(script)
    config = dataclasses.replace(sampler.rollout_config, record_events=True)
    with contextlib.closing(EvaluationFolder(epath.Path(path), {}, "a script")) as folder:
        missing = missing_samples(wanted_samples(system, {"tasks": tasks}, samples), folder)
        evaluator = Evaluator(system, missing, Driver(sampler, config, False), 1, folder)
        with contextlib.closing(evaluator):
            while not evaluator.done:
                evaluator.step()
        return score_file(system, tasks, samples, folder), len(sampler.requests)
