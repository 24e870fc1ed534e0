"""The encoders' families: what each calls its tensors, and how it differs from BERT."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ClassifierNames:
    """A sequence classifier's head: a linear layer, an activation, perhaps a norm, and a last linear layer."""

    dense: str
    activation: str = "tanh"
    norm: str = ""
    output: str = "classifier"
    configurable: bool = (
        False  # config.json gives its pooling, its activation, and whether `dense` has a bias
    )


@dataclass(frozen=True)
class EncoderFamily:
    root: str  # before each name, in a checkpoint that was saved with a task's head
    classifier: ClassifierNames
    words: str = "embeddings.word_embeddings"
    embedding_norm: str = "embeddings.LayerNorm"
    layer: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: tuple[str, ...] = ("intermediate.dense",)  # in a gated MLP, the gate's rows come first
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"
    final_norm: str = ""  # a family that has one puts its other norms before their blocks, and not after
    gated: bool = False
    token_types: bool = True
    after_padding: bool = False  # positions count on from the padding token's id, and skip that token
    relative: bool = False  # attention scores get a learned bias for each distance
    rotary: bool = False  # it has RoPE in place of a table of positions
    in_protocol_1: bool = True


_ROBERTA = EncoderFamily(
    "roberta.", ClassifierNames("classifier.dense", output="classifier.out_proj"), after_padding=True
)
FAMILIES = {
    "bert": EncoderFamily("bert.", ClassifierNames("bert.pooler.dense")),
    "camembert": _ROBERTA,
    "distilbert": EncoderFamily(
        "distilbert.",
        ClassifierNames("pre_classifier", activation="relu"),
        layer="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        up=("ffn.lin1",),
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
        token_types=False,
    ),
    "modernbert": EncoderFamily(
        "model.",
        ClassifierNames("head.dense", activation="gelu", norm="head.norm", configurable=True),
        words="embeddings.tok_embeddings",
        embedding_norm="embeddings.norm",
        layer="layers",
        qkv=("attn.Wqkv",),
        attention_out="attn.Wo",
        attention_norm="attn_norm",
        up=("mlp.Wi",),
        down="mlp.Wo",
        mlp_norm="mlp_norm",
        final_norm="final_norm",
        gated=True,
        token_types=False,
        rotary=True,
        in_protocol_1=False,
    ),
    "mpnet": replace(
        _ROBERTA,
        root="mpnet.",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_out="attention.attn.o",
        attention_norm="attention.LayerNorm",
        token_types=False,
        relative=True,
    ),
    "nomic_bert": EncoderFamily(
        "nomic_bert.",
        ClassifierNames("nomic_bert.pooler.dense"),
        embedding_norm="emb_ln",
        layer="encoder.layers",
        qkv=("attn.Wqkv",),
        attention_out="attn.out_proj",
        attention_norm="norm1",
        up=("mlp.fc12", "mlp.fc11"),
        down="mlp.fc2",
        mlp_norm="norm2",
        gated=True,
        rotary=True,
        in_protocol_1=False,
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}
