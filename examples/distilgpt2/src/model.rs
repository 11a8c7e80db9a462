//! GPT-2, with the fields named as Hugging Face names its weights.

use std::path::Path;

use tapeflow::io::{Format, NamedTensors};
use tapeflow::layers::{Dense, Embedding, KeyValueCache, LayerNorm, Lora};
use tapeflow::nn::{self, Mask};
use tapeflow::saved_model::Exporter;
use tapeflow::{self as tf, DType, MatMulOptions, Module, Result, Tensor, TensorSpec, dims, s};

#[derive(Clone, Copy)]
pub(crate) struct Config {
    pub(crate) vocabulary: usize,
    pub(crate) positions: usize,
    pub(crate) width: usize,
    pub(crate) heads: usize,
    pub(crate) layers: usize,
    pub(crate) epsilon: f64,
    /// That of the weights, and of what passes between the layers.
    pub(crate) dtype: DType,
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

impl Attention {
    fn call(&self, x: Tensor, cache: Option<&KeyValueCache>) -> Tensor {
        let shape = x.dynamic_shape();
        let apart = dims![x.dim(0), x.dim(1), 3, self.heads, self.depth];
        let parts = tf::transpose(tf::reshape(self.c_attn.call(x), apart), [2, 0, 3, 1, 4]);
        let [query, key, value] = [0, 1, 2].map(|part| parts.slice(s![part]));
        let heads = match cache {
            Some(cache) => cache.attend(query, key, value, None),
            None => nn::attention(query, key, value, Mask::Causal),
        };
        self.c_proj.call(tf::reshape(tf::transpose(heads, [0, 2, 1, 3]), shape))
    }
}

impl Gpt2 {
    pub(crate) fn new(config: Config) -> Result<Self> {
        let Config { width, heads, dtype, .. } = config;
        let norm = || LayerNorm::builder(width).epsilon(config.epsilon).dtype(dtype).build();
        let dense = |inputs, units| Dense::builder(inputs, units).dtype(dtype).build();
        let block = |_| {
            let (c_attn, c_proj) = (dense(width, 3 * width)?, dense(width, width)?);
            let attn = Attention { c_attn, c_proj, heads, depth: width / heads.max(1) };
            let mlp = Mlp { c_fc: dense(width, 4 * width)?, c_proj: dense(4 * width, width)? };
            Ok(Block { ln_1: norm()?, attn, ln_2: norm()?, mlp })
        };
        Ok(Self {
            wte: Embedding::builder(config.vocabulary, width).dtype(dtype).build()?,
            wpe: Embedding::builder(config.positions, width).dtype(dtype).build()?,
            h: (0..config.layers).map(block).collect::<Result<_>>()?,
            ln_f: norm()?,
        })
    }

    /// Takes on the weights in `file`, where our `h/0/ln_1/gamma` is `transformer.h.0.ln_1.weight`.
    /// They are read one at a time, so the model is never held twice.
    pub(crate) fn load(&self, file: &Path) -> Result<()> {
        self.named_variables().iter().try_for_each(|(path, variable)| {
            let (layer, role) = path.rsplit_once('/').unwrap_or_default();
            let role = if matches!(role, "bias" | "beta") { "bias" } else { "weight" };
            let name = format!("{}.{role}", layer.replace('/', "."));
            let is_wanted = |key: &str| key.trim_start_matches("transformer.") == name;
            let found = Format::of(file).read_some(file, is_wanted)?;
            let found: NamedTensors = found.into_iter().map(|(_, x)| (name.clone(), x)).collect();
            variable.assign(tf::cast(found.get(&name)?, variable.dtype()))
        })
    }

    /// Freezes the weights, and gives the projections of attention adapters of this `rank`.
    pub(crate) fn enable_lora(&mut self, rank: usize) -> Result<()> {
        self.set_trainable(false);
        self.projections().try_for_each(|dense| dense.enable_lora(rank, rank as f64))
    }

    /// Adds any adapters to the weights, which leaves a plain GPT-2.
    pub(crate) fn merge_lora(&mut self) -> Result<()> {
        self.projections().try_for_each(Lora::merge_lora)
    }

    fn projections(&mut self) -> impl Iterator<Item = &mut Dense> {
        self.h.iter_mut().flat_map(|Block { attn, .. }| [&mut attn.c_attn, &mut attn.c_proj])
    }

    /// The features of `tokens`. With a cache for each block, they follow the tokens in those.
    fn hidden(&self, tokens: &Tensor, caches: &[KeyValueCache]) -> Tensor {
        let steps = tf::range(0, tokens.dim(1), 1);
        let positions = caches.first().map_or(steps.clone(), |cache| steps + cache.position());
        let mut x = self.wte.call(tokens) + self.wpe.call(positions);
        for (index, Block { ln_1, attn, ln_2, mlp }) in self.h.iter().enumerate() {
            x = attn.call(ln_1.call(&x), caches.get(index)) + x;
            x = mlp.c_proj.call(nn::approximate_gelu(mlp.c_fc.call(ln_2.call(&x)))) + x;
        }
        self.ln_f.call(x)
    }

    fn head(&self, hidden: Tensor) -> Tensor {
        // In `bf16`, logits near 100 would be rounded to halves.
        let [hidden, table] =
            [hidden, self.wte.embeddings().value()].map(|x| tf::cast(x, DType::F32));
        tf::matmul_with(hidden, table, MatMulOptions::default().transpose_b(true))
    }

    /// From `[batch, length]` to the scores of each next token, `[batch, length, vocabulary]`.
    pub(crate) fn logits(&self, tokens: &Tensor) -> Tensor {
        self.head(self.hidden(tokens, &[]))
    }

    /// The mean surprise at each token but the first.
    pub(crate) fn loss(&self, tokens: &Tensor) -> Tensor {
        let (seen, next) = (tokens.slice(s![.., ..-1]), tokens.slice(s![.., 1..]));
        tf::reduce_mean(nn::sparse_softmax_cross_entropy_with_logits(next, self.logits(&seen)), ..)
    }

    /// `count` tokens to follow `prompt`, one at a time. At a `temperature` of 0 each is the
    /// likeliest. Unless it `uses_cache`, the model reads the whole text again for each.
    pub(crate) fn generate(
        &self,
        prompt: &[u32],
        count: usize,
        temperature: f64,
        uses_cache: bool,
    ) -> Result<impl Iterator<Item = Result<u32>>> {
        let cache = |Block { attn, .. }: &Block| {
            KeyValueCache::new(
                [1, attn.heads, prompt.len() + count, attn.depth],
                self.wte.embeddings().dtype(),
            )
        };
        let caches = self.h.iter().filter(|_| uses_cache).map(cache).collect::<Result<Vec<_>>>()?;
        // With the cache this is compiled twice: for the prompt, and for a single token.
        let next_logits = tf::function(move |tokens: Tensor| {
            Ok(self.head(self.hidden(&tokens, &caches).slice(s![.., -1])))
        })
        .input_signature([TensorSpec::new(DType::U32, [1, -1])]);

        let mut unread = prompt.to_vec();
        Ok((0..count).map(move |_| {
            let logits = next_logits.call(tf::reshape(&unread, [1, -1]))?;
            let next = match temperature {
                0.0 => tf::argmax(logits, -1),
                _ => tf::random::categorical(logits / temperature, 1),
            };
            let next = tf::cast(next, DType::U32).to_vec()?[0];
            if uses_cache {
                unread.clear();
            }
            unread.push(next);
            Ok(next)
        }))
    }

    /// A SavedModel from `input_ids` to `logits`, for any batch and length.
    pub(crate) fn exporter(&self) -> Result<Exporter> {
        let input = [("input_ids", TensorSpec::new(DType::I32, [-1, -1]))];
        Exporter::new(self).signature("serving_default", input, |inputs| {
            Ok([("logits", self.logits(&inputs["input_ids"]))])
        })
    }
}
