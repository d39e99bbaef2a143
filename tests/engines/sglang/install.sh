#!/usr/bin/env bash
# Install a real SGLang that runs on a plain x86 CPU, into the venv FOLDER. Usage: install.sh FOLDER UV
# This is the makers' wheel without its GPU dependencies, a stub for its native kernels, and two edits.
set -euo pipefail
python=$1/bin/python here=$(dirname "$0")
# Copies, since links would carry the edits into the cache of uv.
pip=("$2" pip install -q --python "$python" --only-binary :all:)
"${pip[@]}" torch==2.14.1 transformers==5.27.1 aiohttp blake3 dill distro einops fastapi IPython jsonschema loguru \
  meteorjson msgspec openai==2.8.0 openai-harmony==0.0.4 partial_json_parser 'pillow<13' prometheus-client psutil \
  pybase64 python-multipart pyzmq requests sentencepiece setproctitle soundfile tiktoken uvicorn uvloop xxhash zstandard
"${pip[@]}" --no-deps --reinstall --link-mode copy sglang==1.0.1 torchvision==0.29.1 compressed-tensors==0.18.0 \
  xgrammar==0.2.9 apache-tvm-ffi==0.1.11 gguf
site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
mkdir -p "$site/sgl_kernel"
cp "$here/sgl_kernel_stub.py" "$site/sgl_kernel/__init__.py"
# The buffer for routed expert ids is pinned through CUDA, even on a CPU.
capturer=$site/sglang/srt/state_capturer/base.py
sed -i 's/^            pin_memory=True,/            pin_memory=device != "cpu",/' "$capturer"
grep -q 'pin_memory=device != "cpu"' "$capturer"
# torch_native reads the latent cache, so DeepSeek's prefill must take the MLA path too.
echo 'AttentionBackendRegistry.register("torch_native", _dispatch_mla_subtype)' \
  >>"$site/sglang/srt/models/deepseek_common/attention_backend_handler.py"
