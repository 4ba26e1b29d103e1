"""vLLM's POST /tokenize and POST /detokenize."""

from tutti.v1.prompt_pb2 import Prompt
from tutti.v1.thinker_pb2 import DetokenizeRequest, TokenizeRequest
from tutti_gateway.api.encoding import json_response
from tutti_gateway.api.rest.chat.paths import PromptPaths
from tutti_gateway.api.rest.chat.prompt import fill_prompt
from tutti_gateway.api.rest.exchange import Exchange
from tutti_gateway.api.rest.inline_files import read_with_files
from tutti_gateway.api.rest.transcripts import Transcripts
from tutti_gateway.api.schemas.text.completions import DetokenizeBody, TokenizeBody
from tutti_gateway.gateway import Gateway


async def answer_tokenize(gateway: Gateway, transcripts: Transcripts, exchange: Exchange) -> None:
    body = await read_with_files(exchange, TokenizeBody.from_json)
    request = TokenizeRequest(
        model=body.model,
        prompt=Prompt(text=body.prompt or "", add_special_tokens=body.add_special_tokens),
        add_generation_prompt=body.add_generation_prompt,
        return_token_strs=body.return_token_strs,
    )
    fill_prompt(request.prompt, body, transcripts)
    found = await gateway.tokenize(request, exchange.call)
    answer = {
        "count": len(found.token_ids),
        "max_model_len": found.max_model_len,
        "tokens": list(found.token_ids),
        "token_strs": list(found.token_strs) if body.return_token_strs else None,
    }
    await exchange.respond(json_response(answer))


async def answer_detokenize(gateway: Gateway, exchange: Exchange) -> None:
    body = await read_with_files(exchange, DetokenizeBody.from_json)
    with PromptPaths("tokens").in_errors():
        found = await gateway.detokenize(
            DetokenizeRequest(model=body.model, token_ids=body.tokens), exchange.call
        )
    await exchange.respond(json_response({"prompt": found.text}))
