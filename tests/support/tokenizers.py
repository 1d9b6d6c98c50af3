"""A tokenizer with one token a byte, and Qwen's control tokens."""

import tokenizers
from transformers import PreTrainedTokenizerFast

from marsjax.rollout.chat import Chat

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MERGED = "ab"  # the one pair of letters that also has a token of its own


def byte_tokenizer(template=CHATML, think_tokens=True):
    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), MERGED]
    vocab = {piece: index for index, piece in enumerate(alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [tuple(MERGED)]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|endoftext|>"])
    backend.add_tokens(["<tool_call>", "</tool_call>", *["<think>", "</think>"] * think_tokens])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=template,
    )


def chat_for(tokenizer):
    return Chat(tokenizer, set(tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])))
