"""A replica that stands in front of vLLM or SGLang, and loads no weights."""
