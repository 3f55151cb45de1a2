"""Adapts a chat template to LiteRT-LM, whose Jinja engine gets other variables than the one in transformers."""

import dataclasses
import json

from transplant.errors import TransplantError
from transplant.export.generating.tokenization import TextFormat

QUESTION = "What is the capital of France?"
# LiteRT-LM gives each message's content as a list of parts, which a template for strings would print or drop.
_JOIN_PARTS = """\
{%- set transplant = namespace(messages=[], text="") -%}
{%- for message in messages -%}
  {%- if message.content is string or not message.content -%}
    {%- set transplant.messages = transplant.messages + [message] -%}
  {%- else -%}
    {%- set transplant.text = "" -%}
    {%- for part in message.content -%}
      {%- set transplant.text = transplant.text ~ part.text -%}
    {%- endfor -%}
    {%- set transplant.messages = transplant.messages + [dict(message, content=transplant.text)] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = transplant.messages -%}
"""


def for_litert_lm(text_format: TextFormat, start_token: str) -> str:
    """Returns a template that gives the same prompts in LiteRT-LM as the model's own does in transformers.

    Args:
        text_format: It must have a chat template.
        start_token: The text of the token that the runtime itself puts in front of a conversation, or "". The template
            then leaves it out.
    """
    from transplant.export.litert_lm.jinja_dialect import to_minijinja  # It needs jinja2, which is optional.

    assert text_format.chat_template is not None
    variables = "".join(
        f"{{%- set {name} = {_literal(token)} -%}}\n"
        for name, token in text_format.special_tokens.items()
        if name.isidentifier()
    )
    body = to_minijinja(text_format.chat_template)
    joining = _JOIN_PARTS if _takes_strings(text_format) else ""
    # Jinja drops a line break at the end of a template, which is no longer the end here. The one in front of the body
    # is dropped too, and lets that begin a line as it did.
    prompt = "{%- set prompt %}\n" + body.removesuffix("\n") + "{{ '' }}{%- endset -%}\n"
    length = len(start_token)
    output = f"{{{{- prompt[{length}:] if prompt[:{length}] == {_literal(start_token)} else prompt -}}}}"
    return variables + joining + prompt + output


def _takes_strings(text_format: TextFormat) -> bool:
    """Returns whether the template prints a content that is a string. A multimodal model's may take only parts."""
    question = f'{{%- set messages = [{{"role": "user", "content": {_literal(QUESTION)}}}] -%}}'
    with_question = dataclasses.replace(text_format, chat_template=f"{question}{text_format.chat_template}")
    try:
        return QUESTION in with_question.render([])
    except TransplantError:
        return False


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
