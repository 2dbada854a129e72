from corellm_guided._schema.document import Schema


def parse(constraint, vocabulary):
    if constraint.kind != "json":
        raise ValueError(f"{constraint.kind} is not supported yet.")
    return Schema(constraint.source)
