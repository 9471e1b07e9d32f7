"""PEFT: `adapter_config.json` next to `adapter_model.safetensors` or `.bin`."""
