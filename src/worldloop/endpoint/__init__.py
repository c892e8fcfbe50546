"""An HTTP endpoint that speaks OpenAI's and Anthropic's APIs for any `Model`."""
