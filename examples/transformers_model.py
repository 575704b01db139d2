"""Train a small transformers model on packed documents, then generate from a padded batch, with Headlong's attention.

The model starts from random weights and learns to count, so nothing is downloaded. For a real one, pass the same
`attn_implementation` to `from_pretrained`.
"""

import torch
import transformers

from headlong.integrations.transformers import register

register()
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

config = transformers.LlamaConfig(
    vocab_size=32,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=64,
    pad_token_id=0,
)
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="headlong").to(device)
sixteen_bits = torch.autocast(device, torch.float16, enabled=device == "cuda")  # the fastest kernels take no fp32

# One row with no padding. Its position ids and offsets keep the documents apart.
documents = [{"input_ids": list(range(start, end))} for start, end in ((3, 20), (10, 32), (5, 9))]
packed = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(documents)
packed = transformers.BatchEncoding(packed).to(device)

optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
for step in range(41):
    with sixteen_bits:
        loss = model(**packed).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

prompts = torch.tensor([[0, 0, 4, 5], [17, 18, 19, 20]], device=device)  # padded on the left
with sixteen_bits:
    texts = model.eval().generate(prompts, attention_mask=prompts != 0, max_new_tokens=5)
for prompt, text in zip(prompts.tolist(), texts.tolist(), strict=True):
    print(prompt, "->", text[len(prompt) :])
