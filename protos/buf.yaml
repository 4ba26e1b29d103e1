version: v2
lint:
  use:
    - STANDARD
    - COMMENT_SERVICE
    - COMMENT_RPC
    - COMMENT_MESSAGE
    - COMMENT_ENUM
  ignore_only:
    # The gateway passes the messages of Tokenize and Detokenize on as they are.
    RPC_REQUEST_RESPONSE_UNIQUE:
      - tutti/v1/gateway.proto
      - tutti/v1/thinker.proto
breaking:
  use:
    - FILE
