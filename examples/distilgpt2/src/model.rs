//! GPT-2, with the fields named as Hugging Face names its weights.

use tapeflow::io::NamedTensors;
use tapeflow::layers::{Dense, Embedding, LayerNorm};
use tapeflow::nn::{self, Mask};
use tapeflow::saved_model::Exporter;
use tapeflow::{self as tf, DType, MatMulOptions, Module, Result, Tensor, TensorSpec, s};

#[derive(Clone, Copy)]
pub(crate) struct Config {
    pub(crate) vocabulary: usize,
    pub(crate) positions: usize,
    pub(crate) width: usize,
    pub(crate) heads: usize,
    pub(crate) layers: usize,
    pub(crate) epsilon: f64,
}

#[derive(Module)]
pub(crate) struct Gpt2 {
    wte: Embedding,
    wpe: Embedding,
    h: Vec<Block>,
    ln_f: LayerNorm,
}

#[derive(Module)]
struct Block {
    ln_1: LayerNorm,
    attn: Attention,
    ln_2: LayerNorm,
    mlp: Mlp,
}

#[derive(Module)]
struct Attention {
    c_attn: Dense,
    c_proj: Dense,
    heads: usize,
    depth: usize,
}

#[derive(Module)]
struct Mlp {
    c_fc: Dense,
    c_proj: Dense,
}

/// A layer's keys and values for the tokens so far, after which only one token may follow.
type Past = Option<(Tensor, Tensor)>;

impl Attention {
    fn call(&self, x: Tensor, past: &mut Past) -> Tensor {
        let shape = x.dynamic_shape();
        let apart = [x.dim(0), x.dim(1), 3.into(), self.heads.into(), self.depth.into()];
        let parts = tf::transpose(tf::reshape(self.c_attn.call(x), apart), [2, 0, 3, 1, 4]);
        let [query, key, value] = [0, 1, 2].map(|part| parts.slice(s![part]));
        let (keys, values, mask) = match past.take() {
            None => (key, value, Mask::Causal),
            Some((keys, values)) => {
                (tf::concat([keys, key], 2), tf::concat([values, value], 2), Mask::None)
            }
        };
        let (keys, values) = &*past.insert((keys, values));
        let heads = nn::attention(query, keys, values, mask);
        self.c_proj.call(tf::reshape(tf::transpose(heads, [0, 2, 1, 3]), shape))
    }
}

impl Gpt2 {
    pub(crate) fn new(config: Config) -> Result<Self> {
        let Config { width, heads, .. } = config;
        let norm = || LayerNorm::builder(width).epsilon(config.epsilon).build();
        let block = |_| {
            let (c_attn, c_proj) = (Dense::new(width, 3 * width)?, Dense::new(width, width)?);
            let attn = Attention { c_attn, c_proj, heads, depth: width / heads.max(1) };
            let mlp =
                Mlp { c_fc: Dense::new(width, 4 * width)?, c_proj: Dense::new(4 * width, width)? };
            Ok(Block { ln_1: norm()?, attn, ln_2: norm()?, mlp })
        };
        Ok(Self {
            wte: Embedding::new(config.vocabulary, width)?,
            wpe: Embedding::new(config.positions, width)?,
            h: (0..config.layers).map(block).collect::<Result<_>>()?,
            ln_f: norm()?,
        })
    }

    /// Takes on `weights`, where our `h/0/ln_1/gamma` is `transformer.h.0.ln_1.weight`.
    pub(crate) fn load(&self, weights: NamedTensors) -> Result<()> {
        let bare = |(name, weight): (String, _)| {
            (name.trim_start_matches("transformer.").to_owned(), weight)
        };
        let weights: NamedTensors = weights.into_iter().map(bare).collect();
        self.named_variables().iter().try_for_each(|(path, variable)| {
            let (layer, role) = path.rsplit_once('/').unwrap_or_default();
            let role = if matches!(role, "bias" | "beta") { "bias" } else { "weight" };
            variable.assign(weights.get(&format!("{}.{role}", layer.replace('/', ".")))?)
        })
    }

    fn hidden(&self, tokens: &Tensor, positions: Tensor, pasts: &mut [Past]) -> Tensor {
        let mut x = self.wte.call(tokens) + self.wpe.call(positions);
        for (Block { ln_1, attn, ln_2, mlp }, past) in self.h.iter().zip(pasts) {
            x = attn.call(ln_1.call(&x), past) + x;
            x = mlp.c_proj.call(nn::approximate_gelu(mlp.c_fc.call(ln_2.call(&x)))) + x;
        }
        self.ln_f.call(x)
    }

    fn head(&self, hidden: Tensor) -> Tensor {
        tf::matmul_with(hidden, self.wte.embeddings(), MatMulOptions::default().transpose_b(true))
    }

    /// From `[batch, length]` to the scores of each next token, `[batch, length, vocabulary]`.
    pub(crate) fn logits(&self, tokens: &Tensor) -> Tensor {
        self.head(self.hidden(
            tokens,
            tf::range(0, tokens.dim(1), 1),
            &mut vec![None; self.h.len()],
        ))
    }

    /// The mean surprise at each token but the first.
    pub(crate) fn loss(&self, tokens: &Tensor) -> Tensor {
        let (seen, next) = (tokens.slice(s![.., ..-1]), tokens.slice(s![.., 1..]));
        tf::reduce_mean(nn::sparse_softmax_cross_entropy_with_logits(next, self.logits(&seen)), ..)
    }

    /// `count` tokens to follow `prompt`. At a `temperature` of 0 each is the likeliest.
    pub(crate) fn generate(
        &self,
        prompt: &[u32],
        count: usize,
        temperature: f64,
    ) -> Result<Vec<u32>> {
        let (mut tokens, mut pasts, mut seen) = (prompt.to_vec(), vec![None; self.h.len()], 0);
        for _ in 0..count {
            let fresh = tf::reshape(&tokens[seen..], [1, -1]);
            let hidden = self.hidden(&fresh, tf::range(seen, tokens.len(), 1), &mut pasts);
            let logits = self.head(hidden.slice(s![.., -1]));
            let next = match temperature {
                0.0 => tf::argmax(logits, -1),
                _ => tf::random::categorical(logits / temperature, 1),
            };
            seen = tokens.len();
            tokens.extend(tf::cast(next, DType::U32).to_vec::<u32>()?);
        }
        Ok(tokens.split_off(prompt.len()))
    }

    /// A SavedModel from `input_ids` to `logits`, for any batch and length.
    pub(crate) fn exporter(&self) -> Result<Exporter> {
        let input = [("input_ids", TensorSpec::new(DType::I32, [-1, -1]))];
        Exporter::new(self).signature("serving_default", input, |inputs| {
            Ok([("logits", self.logits(&inputs["input_ids"]))])
        })
    }
}
