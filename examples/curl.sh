#!/usr/bin/env bash
# Text-to-speech, transcription and a streamed answer with curl: examples/curl.sh [URL]
set -euo pipefail
url=${1:-http://127.0.0.1:8000}

curl -sS --fail-with-body "$url/v1/audio/speech" -d '{"input": "Good morning to you.", "response_format": "wav"}' -o answer.wav
curl -sS --fail-with-body "$url/v1/audio/transcriptions" -F file=@answer.wav -F response_format=text
curl -sSN --fail-with-body "$url/v1/chat/completions" \
  -d '{"messages": [{"role": "user", "content": "Count to three."}], "max_tokens": 8, "stream": true}'
