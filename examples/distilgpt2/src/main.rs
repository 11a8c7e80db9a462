//! Fine-tunes distilgpt2 on a text, generates from it, and exports it as a SavedModel.

mod model;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use hf_hub::HFClientSync;
use tapeflow::data::Batches;
use tapeflow::io::NamedTensors;
use tapeflow::layers::lora_adapters;
use tapeflow::optimizers::{Adam, Optimizer};
use tapeflow::{self as tf, DType, GradientTape, Module, Tensor, Variable};
use tokenizers::{DecodeOptions, EncodeOptions, Tokenizer};

use model::{Config, Gpt2};

/// Fine-tunes distilgpt2 on a text, generates from it, and exports it as a SavedModel.
#[derive(Parser)]
struct Options {
    /// A folder with config.json, tokenizer.json and model.safetensors [default: download them]
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,
    /// Hold the weights in bf16, which halves the memory and speeds up generation
    #[arg(long)]
    bf16: bool,
    /// A UTF-8 text to fine-tune on [default: none]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    #[arg(long, default_value_t = 30)]
    steps: usize,
    #[arg(long, default_value_t = 2)]
    batch_size: usize,
    /// The tokens of one example
    #[arg(long, default_value_t = 128)]
    length: usize,
    /// [default: 5e-5, or 2e-3 with --lora]
    #[arg(long)]
    learning_rate: Option<f64>,
    /// Freeze the model, and fine-tune adapters of this rank on its attention
    #[arg(long, value_name = "RANK")]
    lora: Option<usize>,
    /// Start from the adapters in this file
    #[arg(long, value_name = "FILE", requires = "lora")]
    load_adapters: Option<PathBuf>,
    /// Write the adapters alone, as .safetensors or .npz
    #[arg(long, value_name = "FILE", requires = "lora")]
    save_adapters: Option<PathBuf>,
    /// The text to continue
    #[arg(long, default_value = "The gradient of")]
    prompt: String,
    /// How many tokens to generate
    #[arg(long, default_value_t = 40)]
    tokens: usize,
    /// 0 takes the likeliest token each time
    #[arg(long, default_value_t = 0.7)]
    temperature: f64,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Read the whole text again for each token, with no cache of keys and values
    #[arg(long)]
    no_cache: bool,
    /// Show the time per token, for every 32 tokens
    #[arg(long)]
    timings: bool,
    /// Write the prompt's tokens and their logits, for compare.py
    #[arg(long, value_name = "FILE.npz")]
    logits: Option<PathBuf>,
    /// A new folder for the SavedModel
    #[arg(long, value_name = "DIR")]
    export: Option<PathBuf>,
}

impl Options {
    fn file(&self, name: &str) -> Result<PathBuf> {
        let Some(folder) = &self.model else {
            let hub = HFClientSync::new()?.model("distilbert", "distilgpt2");
            return hub
                .download_file()
                .filename(name)
                .send()
                .with_context(|| format!("downloading {name}"));
        };
        let path = folder.join(name);
        ensure!(path.is_file(), "there is no file {path:?}");
        Ok(path)
    }
}

fn read_config(path: &Path, dtype: DType) -> Result<Config> {
    let json: serde_json::Value = serde_json::from_slice(&fs::read(path)?)?;
    ensure!(
        json["model_type"] == "gpt2" && json["activation_function"] == "gelu_new",
        "it is not that of a GPT-2"
    );
    let number =
        |key: &str| json[key].as_f64().with_context(|| format!("it has no number {key:?}"));
    Ok(Config {
        vocabulary: number("vocab_size")? as usize,
        positions: number("n_positions")? as usize,
        width: number("n_embd")? as usize,
        heads: number("n_head")? as usize,
        layers: number("n_layer")? as usize,
        epsilon: number("layer_norm_epsilon")?,
        dtype,
    })
}

fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    let encoded =
        tokenizer.encode(text, &EncodeOptions::default()).wait().map_err(|error| anyhow!(error))?;
    Ok(encoded[0].ids().iter().map(|&token| token.into()).collect())
}

fn count_weights(variables: &[Variable]) -> tf::Result<i32> {
    variables.iter().map(|variable| tf::size(variable).scalar::<i32>()).sum()
}

/// Trains on all of `tokens` but the last batch, on which it measures the loss.
fn fine_tune(model: &Gpt2, tokens: &[u32], options: &Options) -> Result<()> {
    let (batch_size, length) = (options.batch_size, options.length + 1);
    let (rows, count) = (tokens.len() / length, tokens.len());
    ensure!(
        rows / 2 >= batch_size,
        "the text has {count} tokens, which is less than two batches; lower --length"
    );
    let examples = tf::reshape(&tokens[..rows * length], [rows, length]);
    let held_out = examples.slice(tf::s![rows - batch_size..]);
    let batches = Batches::new(examples.slice(tf::s![..rows - batch_size]), batch_size)?
        .shuffle(options.seed);

    let weights = model.trainable_variables();
    let (trained, all) = (count_weights(&weights)?, count_weights(&model.variables())?);
    eprintln!("training {trained} of {all} weights");
    let rate = options.learning_rate.unwrap_or(if options.lora.is_some() { 2e-3 } else { 5e-5 });
    let adam = Adam::new(&weights, rate)?.global_clip_norm(1.0);
    let step = tf::function(|batch: Tensor| {
        let tape = GradientTape::new();
        let loss = model.loss(&batch);
        adam.apply(&tape.gradient(&loss, &weights)?)?;
        Ok(loss)
    });

    let before: f32 = model.loss(&held_out).scalar()?;
    for (number, batch) in (1..=options.steps).zip((0..).flat_map(|epoch| batches.epoch(epoch))) {
        let loss: f32 = step.call(batch)?.scalar()?;
        ensure!(loss.is_finite(), "the loss is {loss}; lower --learning-rate");
        eprintln!("step {number}/{}: loss {loss:.3}", options.steps);
    }
    eprintln!(
        "held-out loss: {before:.3} before, {:.3} after",
        model.loss(&held_out).scalar::<f32>()?
    );
    Ok(())
}

fn generate(model: &Gpt2, prompt: &[u32], options: &Options) -> Result<Vec<u32>> {
    tf::random::set_seed(options.seed);
    let (mut tokens, mut times, mut start) = (Vec::new(), Vec::new(), Instant::now());
    for token in model.generate(prompt, options.tokens, options.temperature, !options.no_cache)? {
        tokens.push(token?);
        times.push(std::mem::replace(&mut start, Instant::now()).elapsed());
    }
    if options.timings {
        for (first, times) in (prompt.len()..).step_by(32).zip(times.chunks_mut(32)) {
            times.sort_unstable();
            let (last, median) = (first + times.len() - 1, times[times.len() / 2]);
            eprintln!("positions {first} to {last}: a median of {median:.1?} per token");
        }
    }
    Ok(tokens)
}

fn main() -> Result<()> {
    let options = Options::parse();
    ensure!(options.temperature >= 0.0, "--temperature cannot be negative");
    if let Some(folder) = &options.export {
        ensure!(!folder.exists(), "{folder:?} exists; --export makes a new folder");
    }
    options.save_adapters.iter().try_for_each(tf::io::check_write)?;
    let read =
        |path: &PathBuf| fs::read_to_string(path).with_context(|| format!("reading {path:?}"));
    let text = options.text.as_ref().map(read).transpose()?;

    let dtype = if options.bf16 { DType::BF16 } else { DType::F32 };
    let config =
        read_config(&options.file("config.json")?, dtype).context("reading config.json")?;
    let tokenizer =
        tokenizers::from_file(options.file("tokenizer.json")?).map_err(|error| anyhow!(error))?;
    let (prompt, most) = (encode(&tokenizer, &options.prompt)?, config.positions);
    ensure!(!prompt.is_empty(), "--prompt is empty");
    ensure!((1..=most).contains(&options.length), "--length is between 1 and {most}");
    ensure!(
        prompt.len().saturating_add(options.tokens) <= most,
        "the prompt and --tokens come to more than {most} tokens"
    );

    let mut model = Gpt2::new(config)?;
    model.load(&options.file("model.safetensors")?)?;
    // The weights that the layers started with would otherwise stay in the cache of buffers.
    tf::config::release_cached_memory();
    if let Some(rank) = options.lora {
        model.enable_lora(rank)?;
    }
    if let Some(path) = &options.load_adapters {
        tf::io::read(path)?.assign_to(&lora_adapters(&model)?)?;
    }
    if let Some(text) = text {
        fine_tune(&model, &encode(&tokenizer, &text)?, &options)?;
    }
    if let Some(path) = &options.save_adapters {
        tf::io::write(path, &NamedTensors::of(&lora_adapters(&model)?)?)?;
    }
    model.merge_lora()?;
    if let Some(folder) = &options.export {
        model.exporter()?.save(folder)?;
    }
    if let Some(path) = &options.logits {
        let ids = tf::reshape(&prompt, [1, -1]);
        tf::io::Format::Npz
            .write(path, &[("logits", model.logits(&ids)), ("input_ids", ids)].into())?;
    }

    let generated = generate(&model, &prompt, &options)?;
    println!(
        "{}{}",
        options.prompt,
        tokenizer.decode(&generated, &DecodeOptions::default()).map_err(|error| anyhow!(error))?
    );
    Ok(())
}
