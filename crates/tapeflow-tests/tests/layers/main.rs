//! Holds the source to the layers that `docs/architecture.md` describes.

mod imports;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use imports::{Import, Sources, imports};

/// The library's folders, from the bottom. Each imports only from those before it.
const LAYERS: &[&str] =
    &["engine", "neural", "distribute", "files", "data", "tensorflow", "train", "keras"];

/// The groups of the library's files that may import each other, because they truly recurse.
const RECURSIVE: &[&[&str]] = &[
    // A gradient rule calls ops, and every op is shown to the tapes and traces.
    &["engine"],
    // An imported value may be a list, whose elements are such values.
    &["tensorflow/import/value.rs", "tensorflow/import/list.rs"],
];

#[test]
fn the_library_imports_only_downwards() {
    assert_none(layer_offences(&read("tapeflow")));
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut offences = circle_offences(&read("tapeflow"), RECURSIVE);
    for name in ["tapeflow-cli", "tapeflow-formats", "tapeflow-gpu", "tapeflow-kernels"] {
        offences.extend(circle_offences(&read(name), &[]).iter().map(|o| format!("{name}: {o}")));
    }
    assert_none(offences);
}

#[test]
fn at_most_five_files_of_the_library_ask_for_the_gpu_feature() {
    let mut files = read("tapeflow");
    files.retain(|_, source| source.replace(char::is_whitespace, "").contains("feature=\"gpu\""));
    assert!(files.len() <= 5, "{:?}", files.keys());
}

fn assert_none(offences: Vec<String>) {
    assert!(offences.is_empty(), "\n{}\n", offences.join("\n"));
}

fn layer(file: &Path) -> Option<usize> {
    LAYERS.iter().position(|layer| file.starts_with(layer))
}

fn goes_up(import: &Import) -> bool {
    layer(&import.from).zip(layer(&import.to)).is_some_and(|(from, to)| from < to)
}

/// The files that are in no layer, and the imports that go up.
fn layer_offences(sources: &Sources) -> Vec<String> {
    let strays = sources.keys().filter(|file| layer(file).is_none() && !file.ends_with("lib.rs"));
    let imports = imports(sources);
    let upward = imports.iter().filter(|import| goes_up(import));
    strays
        .map(|file| format!("{} is in no layer", file.display()))
        .chain(describe(upward))
        .collect()
}

/// The imports that are part of a circle, unless both files are in one of the `recursive` groups.
fn circle_offences(sources: &Sources, recursive: &[&[&str]]) -> Vec<String> {
    let mut imports = imports(sources);
    // Upward imports have a test of their own, and would put whole layers in one circle.
    imports.retain(|import| !import.re_export && !goes_up(import));

    let mut imported: BTreeMap<&Path, BTreeSet<&Path>> = BTreeMap::new();
    for import in &imports {
        imported.entry(&import.from).or_default().insert(&import.to);
    }
    let leads_back = |import: &&Import| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![import.to.as_path()]);
        while let Some(file) = next.pop() {
            next.extend(imported.get(file).into_iter().flatten().filter(|to| seen.insert(**to)));
        }
        seen.contains(import.from.as_path())
    };
    let group = |file: &Path| recursive.iter().find(|all| all.iter().any(|p| file.starts_with(p)));
    let may_recurse = |i: &Import| group(&i.from).is_some() && group(&i.from) == group(&i.to);
    describe(imports.iter().filter(|import| !may_recurse(import)).filter(leads_back))
}

/// A line for each pair of files.
fn describe<'a>(imports: impl Iterator<Item = &'a Import>) -> Vec<String> {
    let mut pairs: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for Import { from, to, item, .. } in imports {
        let pair = format!("{} -> {}", from.display(), to.display()).replace('\\', "/");
        pairs.entry(pair).or_default().push(item);
    }
    pairs.into_iter().map(|(pair, items)| format!("{pair} ({})", items.join(", "))).collect()
}

fn read(package: &str) -> Sources {
    let root = Path::new("..").join(package).join("src");
    let files = glob::glob(&format!("{}/**/*.rs", root.display())).unwrap().map(Result::unwrap);
    files
        .map(|file| (file.strip_prefix(&root).unwrap().into(), fs::read_to_string(file).unwrap()))
        .collect()
}

fn made_up(files: &[(&str, &str)]) -> Sources {
    files.iter().map(|&(file, source)| (file.into(), source.into())).collect()
}

/// A library of two layers, with the given source for the lower one.
fn two_layers(engine: &str) -> Sources {
    made_up(&[
        ("lib.rs", "mod engine; mod data; pub use data::{Rows as Table, shuffle};"),
        ("engine/mod.rs", engine),
        ("data/mod.rs", "mod rows; pub use rows::*; use crate::engine::Tensor;"),
        ("data/rows.rs", "pub struct Rows; functions! { shuffle }"),
    ])
}

#[test]
fn an_upward_import_is_found_however_it_is_written() {
    for engine in [
        "use crate::data::rows::Rows;",
        "use crate::Table;",
        "pub use super::data::{Rows as Other};",
        "use crate::data::{self}; fn f(rows: Vec<data::Rows>) {}",
        "use crate::*; fn f() { Table::new(); }",
        "mod inner { fn f() { super::super::Table::new(); } }",
        "fn f() { assert!(crate::Table::new().is_empty()); }",
        "macro_rules! table { () => { $crate::Table::new() } }",
        "macro_rules! table { () => { use $crate::{data::Rows}; } }",
    ] {
        let offences = layer_offences(&two_layers(engine));
        assert_eq!(offences, ["engine/mod.rs -> data/rows.rs (Rows)"], "{engine}");
    }
    let defined_by_a_macro = layer_offences(&two_layers("use crate::shuffle;"));
    assert_eq!(defined_by_a_macro, ["engine/mod.rs -> data/rows.rs (shuffle)"]);
}

#[test]
fn tests_may_import_upwards() {
    let engine = "pub struct Tensor; #[cfg(test)] mod tests { use crate::Table; }";
    assert_eq!(layer_offences(&two_layers(engine)), [""; 0]);
}

#[test]
fn a_folder_in_no_layer_is_found() {
    let sources = made_up(&[("lib.rs", "mod utilities;"), ("utilities/mod.rs", "")]);
    assert_eq!(layer_offences(&sources), ["utilities/mod.rs is in no layer"]);
}

#[test]
fn a_circle_is_found_unless_all_its_files_may_recurse() {
    let sources = made_up(&[
        ("main.rs", "mod a; mod b; mod c; fn main() { a::f() }"),
        ("a.rs", "pub fn f() { crate::b::g() }"),
        ("b.rs", "use super::c::h; pub fn g() { h() }"),
        ("c.rs", "use crate::a; pub fn h() { a::f() }"),
    ]);
    let circle = ["a.rs -> b.rs (g)", "b.rs -> c.rs (h)", "c.rs -> a.rs (f)"];
    assert_eq!(circle_offences(&sources, &[]), circle);
    assert_eq!(circle_offences(&sources, &[&["a.rs", "b.rs"]]), circle[1..]);
    assert_eq!(circle_offences(&sources, &[&["a.rs", "b.rs", "c.rs"]]), [""; 0]);
}

#[test]
fn a_re_export_closes_a_circle_only_where_it_is_used_too() {
    let with = |rest: &str| {
        let root = format!("mod child; pub use child::Child; pub struct Parent; {rest}");
        let child = "pub struct Child(super::Parent);";
        circle_offences(&made_up(&[("lib.rs", &root), ("child.rs", child)]), &[])
    };
    assert_eq!(with(""), [""; 0]);
    let circle = ["child.rs -> lib.rs (Parent)", "lib.rs -> child.rs (Child)"];
    assert_eq!(with("fn f(child: Child) {}"), circle);
}
