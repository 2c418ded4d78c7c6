# /// script
# requires-python = ">=3.11"
# dependencies = ["gguf==0.19.0", "huggingface-hub==2.8.0", "ml-dtypes", "numpy", "safetensors"]
# ///
"""Download SmolLM2 and write it in llama.cpp's format, without PyTorch. Usage: make_gguf.py OUTPUT"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (importing it lets NumPy read the bfloat16 weights)
import numpy
from huggingface_hub import hf_hub_download
from safetensors import safe_open

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUANTIZATION = gguf.GGMLQuantizationType.Q8_0


def read_json(filename):
    return json.loads(Path(hf_hub_download(MODEL, filename)).read_bytes())


def describe_architecture(writer, config):
    for key, write in {
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "max_position_embeddings": writer.add_context_length,
        "num_attention_heads": writer.add_head_count,
        "num_hidden_layers": writer.add_block_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "rope_theta": writer.add_rope_freq_base,
        "bos_token_id": writer.add_bos_token_id,
        "eos_token_id": writer.add_eos_token_id,
    }.items():
        write(config[key])


def describe_tokenizer(writer):
    tokenizer = read_json("tokenizer.json")
    text_by_id = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(text_by_id)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    writer.add_token_list([text_by_id[number] for number in range(len(text_by_id))])
    writer.add_token_types(kinds)
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)  # the chat template opens the prompt itself
    writer.add_chat_template(read_json("tokenizer_config.json")["chat_template"])


def interleave_rotary_rows(matrix, head_size):
    """Transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    within_head = numpy.arange(head_size).reshape(2, -1).T.ravel()
    head_starts = numpy.arange(0, len(matrix), head_size)
    return matrix[numpy.add.outer(head_starts, within_head).ravel()]


def add_weights(writer, config):
    renamer = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), framework="numpy") as weights:
        for source_name in weights.keys():  # noqa: SIM118  (not a dict)
            name = renamer.get_name(source_name.removesuffix(".weight")) + ".weight"
            values = weights.get_tensor(source_name).astype("float32")
            if name.endswith(("attn_q.weight", "attn_k.weight")):
                values = interleave_rotary_rows(values, head_size)
            if values.ndim == 1:
                writer.add_tensor(name, values)
            else:
                writer.add_tensor(name, gguf.quantize(values, QUANTIZATION), raw_dtype=QUANTIZATION)


def main(output):
    config = read_json("config.json")
    writer = gguf.GGUFWriter(output, arch="llama")
    describe_architecture(writer, config)
    describe_tokenizer(writer)
    add_weights(writer, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(sys.argv[1])
