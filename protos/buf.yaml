version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # The folder names the Python package of the generated code, which cannot be `gcs`.
    - PACKAGE_DIRECTORY_MATCH
    # Strategies and states keep the names that they have in Ray.
    - ENUM_VALUE_PREFIX
  ignore_only:
    # Ray documents the fields of its own protocol.
    COMMENT_FIELD: [gcs_protos/ray]
    COMMENT_ENUM_VALUE: [gcs_protos/ray]
breaking:
  use:
    - FILE
