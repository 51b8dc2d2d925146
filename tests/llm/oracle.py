"""`transformers` in float32."""

from importlib.util import find_spec

from tests.system import require


class Oracle:
    def __init__(self, folder):
        require(find_spec("transformers") and find_spec("torch"), "transformers is not installed")
        import torch
        from transformers import AutoModelForCausalLM

        self._torch = torch
        self.model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not report["missing_keys"]

    def logits(self, ids):
        with self._torch.no_grad():
            return self.model(self._torch.tensor([ids])).logits[0].numpy()

    def would_choose(self, prompt, ids):
        """The greedy choice after the prompt and each prefix of `ids`. If that is `ids`, they are greedy."""
        return self.logits([*prompt, *ids[:-1]])[len(prompt) - 1 :].argmax(-1).tolist()
