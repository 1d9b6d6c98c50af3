"""The scheduler against a model of the cache that remembers which prefix wrote each entry."""

import random

import pytest

from marsjax import MarsjaxError
from marsjax.records import Reply, Request
from marsjax.sampler.config import SamplerConfig, plan_shapes
from marsjax.sampler.scheduler import Scheduler, Sequence

LONGEST = 24


@pytest.mark.parametrize("seed", range(40))
def test_any_load_finishes_and_every_sequence_reads_its_own_prefix(seed):
    rng = random.Random(seed)
    page = rng.choice([1, 3, 4])
    config = SamplerConfig(
        slots=rng.choice([1, 3, 16]),
        decode_steps=rng.choice([1, 5]),
        page_size=page,
        cache_tokens=rng.choice([LONGEST, 40, 400]),
    )
    scheduler = Scheduler(plan_shapes(config, rng.choice([1, 2]), LONGEST, 0))
    caches = [{} for _ in range(scheduler.shapes.replicas)]
    arrivals, unfinished = list(range(12)), set()

    def entry(sequence, position):
        return sequence.pages[position // page], position % page

    def compute(cache, sequence, position):
        cache[entry(sequence, position)] = sequence.tokens[: position + 1]
        for earlier in range(position):
            assert cache[entry(sequence, earlier)] == sequence.tokens[: earlier + 1]

    for _ in range(5000):
        if arrivals and (not unfinished or rng.random() < 0.5):
            prompt = tuple(rng.choices([0] * 7 + [1], k=rng.randint(1, 14)))
            key = arrivals.pop(rng.randrange(len(arrivals))), 0
            request = Request(key, "role", prompt, 4, 0, rng.randint(1, LONGEST - len(prompt)))
            for member in range(request.n):
                unfinished.add(sequence := Sequence(request, member, Reply()))
                scheduler.add(sequence)
        if rng.random() < 0.05:
            scheduler.forget_cache()
            caches = [{} for _ in caches]
        plans = scheduler.plan()
        assert any(plan.decodes for plan in plans)
        homes = [{sequence.request.key for sequence in plan.decodes} for plan in plans]
        assert sum(map(len, homes)) == len(set().union(*homes)), "a group is on two replicas"
        for cache, plan in zip(caches, plans, strict=True):
            assert len(plan.decodes) <= config.slots
            for sequence, start, end in plan.prefills:
                for position in range(start, end):
                    compute(cache, sequence, position)
            cache |= {(to, i): cache.get((at, i)) for at, to in plan.copies for i in range(page)}
            for _ in range(config.decode_steps):
                for sequence in filter(lambda s: s.budget, plan.decodes):
                    compute(cache, sequence, sequence.length - 1)
                    sequence.reply.tokens.append(rng.choice([0, 0, 1]))
        ended = {sequence for sequence in unfinished if not sequence.budget}
        scheduler.remove(ended)
        if not (unfinished := unfinished - ended) and not arrivals:
            break
    assert not unfinished and not arrivals
    assert all(replica.pool.free == scheduler.shapes.pages for replica in scheduler._replicas)


def test_a_cache_too_small_for_one_sequence_is_refused_at_the_start():
    with pytest.raises(MarsjaxError, match="cache_tokens=23 cannot hold"):
        plan_shapes(SamplerConfig(cache_tokens=23), 1, LONGEST, 0)


def test_a_next_turn_goes_elsewhere_when_its_own_replica_has_no_pages():
    config = SamplerConfig(slots=4, decode_steps=1, page_size=1, cache_tokens=LONGEST)
    scheduler = Scheduler(plan_shapes(config, 2, LONGEST, 0))

    def add(serial, prompt):
        scheduler.add(new := Sequence(Request((serial, 0), "role", prompt, 1, 0, 4), 0, Reply()))
        return new

    first, other, _ = add(0, (1, 1)), add(1, (2, 2, 2)), add(2, (3,) * 18)
    for _ in range(3):
        scheduler.plan()
        first.reply.tokens.append(5)
    scheduler.remove({first, other})
    turn = add(3, (*first.tokens, *[6] * 10))
    assert scheduler.plan()[1].decodes == [turn]
