"""Questions about language models, answered from their Hugging Face configs."""
