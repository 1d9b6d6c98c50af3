"""Two players take 1, 2 or 3 stones from a pile in turn, and whoever takes the last one wins."""

import random


class Nim:
    roles = ("first", "second")

    def reset(self, seed: int) -> tuple:
        self.stones, self.is_flawless = random.Random(seed).randint(5, 11), True
        return {"first": str(self.stones)}, {}

    def action_schema(self, role: str) -> dict:
        return {"type": "integer", "minimum": 1, "maximum": min(3, self.stones)}

    def step(self, actions: dict) -> tuple:
        [(player, taken)] = actions.items()
        other = "second" if player == "first" else "first"
        # Leaving a multiple of 4 forces a win. Only the scores use this, and no reward does.
        if self.stones % 4 not in (0, taken):
            self.is_flawless = False
        self.stones -= taken
        if self.stones:
            return {other: str(self.stones)}, 0, False, False, {}
        return {}, {player: 1, other: -1}, True, False, {"is_success": self.is_flawless}
