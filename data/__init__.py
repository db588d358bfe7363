"""From users' files to token ids: tokenizers, chat templates, file formats and examples."""
