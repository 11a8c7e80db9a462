//! When an imported graph runs compiled, and when node by node.

use std::fs;
use std::time::Duration;

use prost::Message;
use tapeflow::profiler::{Profile, profile};
use tapeflow::{Graph, Session};
use tapeflow_formats::DataType;
use tapeflow_formats::proto::{Attr, AttrKind, GraphDef, NodeDef, TensorProto, TensorShapeProto};

use crate::prelude::*;
use crate::scratch;

struct Imported(Graph, Session);

impl Imported {
    /// Each line is a node's name, its op and its inputs, or the elements of a constant. Every
    /// dtype is `i32`, and a constant of one element is a scalar.
    fn new(lines: &[&str]) -> Self {
        let node = |line: &&str| {
            let mut words = line.split(' ').map(String::from);
            let (name, op) = (words.next().unwrap(), words.next().unwrap());
            let dtype = DataType::I32 as i32;
            let mut attrs = ["dtype", "element_dtype", "key_dtype", "value_dtype"]
                .map(|name| Attr::new(name, AttrKind::DType(dtype)))
                .to_vec();
            if op == "Const" {
                let small_ints: Vec<_> = words.by_ref().map(|word| word.parse().unwrap()).collect();
                let len = (small_ints.len() > 1).then_some(Some(small_ints.len()));
                let shape = Some(TensorShapeProto::new(len));
                let value = TensorProto { dtype, shape, small_ints, ..TensorProto::default() };
                attrs.push(Attr::new("value", AttrKind::Tensor(value.into())));
            }
            NodeDef { name, op, inputs: words.collect(), attrs, device: String::new() }
        };
        let graph = GraphDef { nodes: lines.iter().map(node).collect(), ..GraphDef::default() };
        let folder = scratch();
        fs::write(folder.path().join("a.pb"), graph.encode_to_vec()).unwrap();
        let graph = Graph::import(folder.path().join("a.pb")).unwrap();
        let session = Session::new(&graph);
        Self(graph, session)
    }

    /// The first output of the node `fetch`, with `x` fed.
    fn run(&self, fetch: &str, x: impl tf::Literal) -> (Result<Tensor>, Profile) {
        let [fetch, fed] = [fetch, "x"].map(|node| self.0.tensor(&format!("{node}:0")).unwrap());
        let x = tf::constant(x);
        profile(|| self.1.run(fetch, &[(&fed, &x)]))
    }
}

fn calls(profile: &Profile, op: &str) -> usize {
    profile.ops().iter().find(|own| own.name == op).map_or(0, |own| own.calls)
}

#[test]
fn an_axis_that_is_fed_runs_node_by_node_and_the_profile_says_why() -> Result<()> {
    let graph = Imported::new(&["x Placeholder", "pair Const 3 4", "y ExpandDims pair x"]);
    for (axis, dims) in [(0, [1, 2]), (1, [2, 1])] {
        let (y, profile) = graph.run("y", axis);
        assert_eq!(y?.dims()?, dims);
        let [(reason, 1)] = profile.untraced().collect::<Vec<_>>()[..] else { panic!("{profile}") };
        assert!(reason.contains("input 1 is computed as the graph runs"), "{reason}");
        assert!(reason.contains("the node \"y\"") && profile.to_string().contains(reason));
    }
    Ok(())
}

#[test]
fn an_error_of_a_compiled_run_names_its_node_and_nothing_runs_twice() {
    let graph = Imported::new(&[
        "x Placeholder",
        "pair Const 3 4",
        "less Neg x",
        "picked Gather pair less",
        "ratio FloorDiv picked x",
        "y Neg ratio",
    ]);
    for (x, kind, node) in
        [(-2, ErrorKind::OutOfRange, "\"picked\""), (0, ErrorKind::InvalidArgument, "\"ratio\"")]
    {
        let (y, profile) = graph.run("y", x);
        assert_fails(y, kind, node);
        assert_eq!((calls(&profile, "Gather"), profile.untraced().count()), (1, 0));
    }
}

/// A list of the distinct elements of `x` and of two threes, of which element `x[0]` is read.
fn list_of_distinct(writes: [&'static str; 2]) -> Vec<&'static str> {
    let start = [
        "x Placeholder",
        "any Const -1",
        "zero Const 0",
        "one Const 1",
        "two Const 2",
        "threes Const 3 3",
        "distinct Unique x",
        "index Gather x zero",
        "empty TensorListReserve any two",
    ];
    [&start[..], &writes, &["y TensorListGetItem full index any"]].concat()
}

#[test]
fn a_list_runs_node_by_node_only_when_its_elements_turn_out_to_differ() -> Result<()> {
    for place in
        ["full TensorListSetItem half one distinct", "full TensorListSetItem half index distinct"]
    {
        let graph =
            Imported::new(&list_of_distinct(["half TensorListSetItem empty zero threes", place]));
        for (x, expected, fallbacks) in [([1, 5, 6], &[1, 5, 6][..], 1), ([1, 5, 5], &[1, 5], 0)] {
            let (y, profile) = graph.run("y", x);
            assert_eq!(y?.to_vec::<i32>()?, expected);
            assert_eq!(profile.untraced().count(), fallbacks, "{profile}");
        }
    }
    Ok(())
}

#[test]
fn a_run_that_has_had_effects_is_never_repeated() -> Result<()> {
    let mut lines = list_of_distinct([
        "half TensorListSetItem empty zero threes",
        "full TensorListSetItem half runs distinct",
    ]);
    lines.extend(["count VariableV2", "start Assign count zero", "runs AssignAdd count one"]);
    let graph = Imported::new(&lines);
    graph.run("start", 0).0?;
    assert_fails(graph.run("y", [1, 5, 6]).0, ErrorKind::InvalidArgument, "differ in shape");
    assert_eq!(graph.run("count", 0).0?.scalar::<i32>()?, 1);
    Ok(())
}

#[test]
fn a_trace_that_failed_for_a_passing_reason_is_tried_again() -> Result<()> {
    let graph = Imported::new(&[
        "x Placeholder",
        "pair Const 3 4",
        "none Const -1",
        "table HashTableV2",
        "y LookupTableFindV2 table x none",
        "fill InitializeTableV2 table x pair",
        "filled Identity none ^fill",
    ]);
    let late = tf::with_timeout(Duration::ZERO, || graph.run("y", 8).0);
    assert_fails(late, ErrorKind::DeadlineExceeded, "timeout");
    assert_fails(graph.run("y", 8).0, ErrorKind::Uninitialized, "table");
    graph.run("filled", [7, 8]).0?;

    let (y, profile) = graph.run("y", 8);
    assert_eq!((y?.scalar::<i32>()?, profile.untraced().count()), (4, 0));
    Ok(())
}

#[test]
fn a_compiled_reshape_works_out_a_size_beside_a_zero_as_tensorflow_does() -> Result<()> {
    let graph = Imported::new(&[
        "x Placeholder",
        "zero Const 0",
        "open Const -1",
        "rows Gather x zero",
        "filled Fill x zero",
        "shape Pack rows open",
        "y Reshape filled shape",
    ]);
    for (x, dims) in [([0, 3, 4], [0, 12]), ([2, 3, 4], [2, 12]), ([2, 0, 4], [2, 0])] {
        let (y, profile) = graph.run("y", x);
        assert_eq!((y?.dims()?, profile.untraced().count()), (&dims[..], 0));
    }
    Ok(())
}
