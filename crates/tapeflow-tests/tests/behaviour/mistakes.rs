//! What the compiler says to a newcomer's usual mistakes.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

/// Each mistake, with a part of the advice that it must get.
const MISTAKES: &[(&str, &str)] = &[
    ("tf::function(|x: &Tensor| Ok(x * 2));", "takes and gives tensors by value"),
    ("tf::function(|plain: Plain| Ok(plain.0));", "write `#[derive(tapeflow::Traceable)]`"),
    ("tf::function(|x: Tensor| Ok(x)).call(2.0);", "a host value as `tf::constant(value)`"),
    ("tf::data::Batches::new(Plain(x), 2);", "write `#[derive(tapeflow::Nest)]`"),
    ("tf::GradientTape::new().gradient(x, dense);", "pass `&model.trainable_variables()`"),
    ("tf::data::Dataset::batch(0..3, 2);", "`map` each item to a tensor"),
    ("tf::exp(tf::Variable::new(1.0));", "open a `Result` with `?`"),
    ("tf::reduce_sum(x, None::<i32>);", "or `..` for all"),
    ("tf::reshape(x, (2, 3));", "expected sizes in brackets"),
    ("x.scalar::<usize>();", "no tensor has elements of `usize`"),
    ("#[derive(tf::Module)] struct Model(Plain);", "write `#[derive(tapeflow::Module)]`"),
    ("#[derive(tf::Nest)] struct Line(tf::Variable);", "`struct Line<W> { slope: W }`"),
    ("let _: &dyn tf::metrics::Metric = &Plain(x);", "is not a metric"),
];

/// The compiler's errors for `source`, against the latest build of the library that it can read.
fn errors(source: &str) -> String {
    let built = env::current_exe().unwrap().with_file_name("");
    let pattern = glob::Pattern::escape(built.to_str().unwrap()) + "libtapeflow-*.rlib";
    let mut libraries: Vec<PathBuf> = glob::glob(&pattern).unwrap().flatten().collect();
    libraries.sort_by_key(|library| library.metadata().unwrap().modified().unwrap());

    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("mistakes.rs"), source).unwrap();
    let compile = |library: &PathBuf| {
        let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
        rustc.args(["--edition=2024", "--crate-type=lib", "--emit=metadata", "-L"]).arg(&built);
        rustc.arg(format!("--extern=tapeflow={}", library.display()));
        rustc.arg("--out-dir").arg(folder.path()).arg(folder.path().join("mistakes.rs"));
        String::from_utf8(rustc.output().unwrap().stderr).unwrap()
    };
    let is_unreadable =
        |errors: &str| ["E0460", "E0463", "E0514"].iter().any(|e| errors.contains(e));
    libraries.iter().rev().map(compile).find(|errors| !is_unreadable(errors)).unwrap()
}

#[test]
fn a_missing_trait_says_what_to_write() {
    let mut source = "use tapeflow::{self as tf, Tensor}; struct Plain(Tensor);".to_owned();
    for (index, (mistake, _)) in MISTAKES.iter().enumerate() {
        source += &format!("\nfn f{index}(x: Tensor, dense: tf::layers::Dense) {{ {mistake} }}");
    }
    let errors = errors(&source);
    for (index, (mistake, advice)) in MISTAKES.iter().enumerate() {
        let place = format!("mistakes.rs:{}:", index + 2);
        let mut own = errors.split("\n\n").filter(|error| error.contains(&place));
        assert!(own.any(|error| error.contains(advice)), "{mistake}\n{errors}");
    }
}
