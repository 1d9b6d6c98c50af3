"""`marsjax train` with a chosen number of CPU devices, and replies that the tiny model can make."""

import os
import sys
import time
from pathlib import Path

import jax

from marsjax import cli
from marsjax.sampler.device import SamplerDevice
from marsjax.systems import research_prompts
from tests.support.tiny_research import read_move

jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
research_prompts.read_move = read_move
decode = SamplerDevice.decode


def decode_unless_told_to_hang(self, command):
    if Path(f"hang-{os.getpid()}").exists():
        time.sleep(600)  # while JAX's heartbeat goes on
    return decode(self, command)


SamplerDevice.decode = decode_unless_told_to_hang
sys.exit(cli.main(["train", *sys.argv[2:]]))
