"""CTranslate2's process. Arguments: a model's folder, the tokens in a reply, and threads. A line in is a batch."""

import json
import sys
import tempfile

import ctranslate2
import transformers

if __name__ == "__main__":
    folder, length, threads = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with tempfile.TemporaryDirectory() as converted:
        ctranslate2.converters.TransformersConverter(folder).convert(converted, quantization="float32", force=True)
        generator = ctranslate2.Generator(converted, intra_threads=threads)
    for line in sys.stdin:
        prompts = list(map(tokenizer.convert_ids_to_tokens, json.loads(line)))
        settings = {"max_length": length, "min_length": length, "sampling_topk": 0, "include_prompt_in_result": False}
        results = generator.generate_batch(prompts, **settings)
        print(json.dumps([len(result.sequences_ids[0]) for result in results]), flush=True)
