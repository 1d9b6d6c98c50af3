"""Chat prompts made from templates, and the Solver's prompt, which `single` and `svc` share."""

import dataclasses

Messages = list[dict[str, str]]


@dataclasses.dataclass(frozen=True)
class Prompt:
    """A template for the user's message, with any system message and worked examples."""

    template: str
    system: str | None = None
    examples: tuple[tuple[dict[str, str], str], ...] = ()
    """Fields and a reply, shown as earlier turns of the chat."""

    def __call__(self, **fields: str) -> Messages:
        """Returns the messages, with these fields in the template."""
        messages = [] if self.system is None else [{"role": "system", "content": self.system}]
        for example, reply in self.examples:
            messages.append({"role": "user", "content": self.template.format(**example)})
            messages.append({"role": "assistant", "content": reply})
        return [*messages, {"role": "user", "content": self.template.format(**fields)}]


SOLVE = {
    "full": Prompt(
        "{problem}\n\nWork the problem out, and show the steps that your answer rests on. "
        "Finish with the final answer in \\boxed{{}}."
    ),
    "brief": Prompt("{problem}"),
}
"""By the value of `--prompts`."""
