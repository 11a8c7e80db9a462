//! A [`Graph`](crate::Graph) as a `GraphDef`.

use tapeflow_formats::proto::{GraphDef, NodeDef};

use super::{Functions, Writer, attr};
use crate::engine::graph::Node;
use crate::engine::graph::trace::Contents;
use crate::engine::op::Purity;
use crate::engine::tensor::{IdMap, IdSet};
use crate::{Result, Tensor, Variable};

/// The graph of `contents`, in which each op and variable keeps its name, and `init` gives the
/// variables their first values.
pub(crate) fn graph_def(contents: &Contents) -> Result<GraphDef> {
    let mut functions = Functions::default();
    let mut writer = Writer::new(&mut functions);
    let names: Vec<_> = contents
        .nodes
        .iter()
        .map(|node| writer.unique(node.name.as_deref().unwrap_or_default()))
        .collect();
    let mut initializers = declare_variables(&mut writer, contents)?;

    let used: IdSet =
        contents.nodes.iter().flat_map(|node| &*node.inputs).map(Tensor::id).collect();
    for (index, (mut node, name)) in contents.nodes.iter().cloned().zip(&names).enumerate() {
        node.narrow(|is_asked, x| is_asked || used.contains(&x.id()), |_| false);
        if !contents.groups.iter().any(|group| group.start < index && index < group.end) {
            writer.forget_effects();
        }
        writer.scope = format!("{name}/");
        writer.after =
            node.after.iter().map(|tensor| writer.source(tensor)).collect::<Result<_>>()?;
        write_named(&mut writer, &node, name)?;
    }
    for assignment in contents.variables.iter().filter_map(|(_, assignment)| assignment.as_ref()) {
        initializers.push(writer.source(assignment)?);
    }
    if !initializers.is_empty() {
        writer.add(
            "init",
            "NoOp",
            initializers.iter().map(|node| format!("^{node}")).collect(),
            vec![],
        );
    }
    let nodes = writer.nodes;
    Ok(functions.into_graph(nodes))
}

/// Adds a handle for each variable. A variable from outside the graph starts with its present
/// value. Returns the nodes that assign those values.
fn declare_variables(writer: &mut Writer, contents: &Contents) -> Result<Vec<String>> {
    let own = contents.variables.iter().map(|(variable, _)| (variable, true));
    let used = contents.nodes.iter().flat_map(|node| &*node.inputs).filter_map(Variable::of_handle);
    let (mut seen, mut assignments) = (IdMap::default(), Vec::new());
    for (variable, is_own) in own.chain(used.map(|variable| (variable, false))) {
        if seen.insert(variable.id(), ()).is_some() {
            continue;
        }
        let name = writer.unique(variable.name().trim_end_matches(":0"));
        writer.variable(&name, variable);
        if !is_own {
            let value = writer.constant(&format!("{name}/value"), &variable.current()?)?;
            let attrs = vec![attr("dtype", variable.dtype())];
            assignments.push(writer.add(
                &format!("{name}/Assign"),
                "AssignVariableOp",
                vec![name, value],
                attrs,
            ));
        }
    }
    Ok(assignments)
}

/// Writes `node` so that its outputs are those of a node called `name`.
fn write_named(writer: &mut Writer, node: &Node, name: &str) -> Result<()> {
    let first = writer.nodes.len();
    writer.node(node)?;
    let inputs =
        node.outputs.iter().map(|output| writer.input(output)).collect::<Result<Vec<_>>>()?;
    // A constant may be shared with other nodes, and so keeps its name.
    let last = writer.nodes[first..].last().filter(|last| last.op != "Const");
    let gives_all = |last: &NodeDef| {
        (0..).zip(&inputs).all(|(index, input)| *input == writer.output(&last.name, "", index))
    };
    if node.op.purity() == Purity::Pure && last.is_some_and(gives_all) {
        writer.nodes.last_mut().expect("it was just written").name = name.to_owned();
    } else {
        let dtypes: Vec<_> = node.outputs.iter().map(Tensor::dtype).collect();
        let (op, types) = match dtypes[..] {
            [dtype] => ("Identity", attr("T", dtype)),
            _ => ("IdentityN", attr("T", dtypes)),
        };
        writer.push(name, op, [inputs, writer.after_effects()].concat(), vec![types]);
    }
    for (index, output) in node.outputs.iter().enumerate() {
        writer.define_output(output, writer.output(name, "", index), name);
    }
    Ok(())
}
