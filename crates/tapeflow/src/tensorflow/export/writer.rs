//! Writing bodies as nodes and functions.

use std::collections::HashMap;

use tapeflow_formats::proto::{
    ArgDef, Attr, AttrKind, DtypeAndShape, FunctionDef, FunctionDefLibrary, GraphDef, NodeDef,
    OpDef, RegisteredGradient, VersionDef,
};
use tapeflow_kernels::fingerprint::{concatenated, fingerprint};

use super::attributes::{attr, attr_with_functions, type_number};
use crate::engine::error::{ensure, error};
use crate::engine::graph::trace::isolated;
use crate::engine::graph::{
    Attribute, Body, GradientFunction, Node, Parameter, Raw, Subgraph, WireType,
};
use crate::engine::op::{Origin, Purity, locate};
use crate::engine::tensor::{IdMap, owned_specs};
use crate::tensorflow::import::output_name;
use crate::tensorflow::{dtype_number, shape_proto, to_proto};
use crate::{Result, Tensor, TensorSpec, Variable};

/// The version of TensorFlow's graphs whose ops and defaults are written.
const PRODUCER: i32 = 2474;

/// The functions of the file that is being written.
#[derive(Default)]
pub(crate) struct Functions {
    library: FunctionDefLibrary,
    count: usize,
    /// A hash of the loops and branches so far. TensorFlow keeps those by name for the whole
    /// process, so two models should not call theirs alike.
    digest: u64,
    pub(crate) gradients: Vec<StoredGradient>,
}

/// What a SavedModel's objects must say of a gradient function.
pub(crate) struct StoredGradient {
    pub(crate) name: String,
    pub(crate) cotangents: Vec<TensorSpec>,
    pub(crate) gradients: Vec<Option<TensorSpec>>,
    /// The function that holds the op, and the names there of the tensors that the gradient reads.
    pub(crate) host: String,
    pub(crate) captures: Vec<String>,
}

impl Functions {
    /// Lets the names of the functions that follow depend on this one.
    fn take_in(&mut self, function: &Subgraph) {
        for node in &function.body.nodes {
            let specs: Vec<_> = node.outputs.iter().map(Tensor::spec_unchecked).collect();
            let own = fingerprint(format!("{}{specs:?}", node.op.name()).as_bytes());
            self.digest = concatenated(self.digest, own);
        }
    }

    /// Writes a function, and gives its name.
    pub(crate) fn add(&mut self, role: &str, function: &Subgraph) -> Result<String> {
        self.count += 1;
        let name = format!("__inference_{role}_{}{:08}", self.count, self.digest % 100_000_000);
        let mut signature = OpDef { name: name.clone(), ..OpDef::default() };
        let mut definition = FunctionDef::default();
        // tf2onnx confuses the tensors of a loop's body with those around it that have their names.
        let scope = format!("f{}_", self.count);
        let (arg, identity) = (format!("{scope}arg"), format!("{scope}Identity"));
        let mut writer = Writer { function: Some(name.clone()), scope, ..Writer::new(self) };
        for (parameter, wire) in function.body.parameters.iter().zip(&function.inputs) {
            let name = writer.unique(&arg);
            signature.inputs.push(argument(&name, wire));
            writer.define(parameter, &name);
        }
        writer.body(&function.body)?;
        for (number, (result, wire)) in
            function.body.results.iter().zip(&function.outputs).enumerate()
        {
            let (output, node) =
                (format!("result_{number}"), writer.identity(&identity, result, wire)?);
            signature.outputs.push(argument(&output, wire));
            definition.returns.insert(output, writer.output(&node, "Identity", 0));
        }
        if let Some(effect) = writer.last_effect {
            signature.control_outputs.push("effects".into());
            definition.control_returns.insert("effects".into(), effect);
        }
        signature.is_stateful = function.body.purity() != Purity::Pure;
        let attrs = vec![attr("_input_shapes", Attribute::Shapes(function.inputs.clone()))];
        let nodes = writer.nodes;
        self.library.functions.push(FunctionDef {
            signature: Some(signature),
            nodes,
            attrs,
            ..definition
        });
        Ok(name)
    }

    /// The graph of `nodes` and these functions.
    pub(crate) fn into_graph(self, nodes: Vec<NodeDef>) -> GraphDef {
        let versions = Some(VersionDef { producer: PRODUCER, min_consumer: 12 });
        GraphDef { nodes, library: Some(self.library), versions }
    }
}

fn argument(name: &str, wire: &WireType) -> ArgDef {
    let held = |variable: &Variable| DtypeAndShape {
        dtype: dtype_number(variable.dtype()),
        shape: Some(shape_proto(variable.shape())),
    };
    let handle_data =
        if let WireType::Handle(variable) = wire { vec![held(variable)] } else { vec![] };
    ArgDef { name: name.to_owned(), dtype: type_number(wire), handle_data }
}

/// A tensor that has been written.
#[derive(Clone)]
struct Wire {
    /// The tensor's name, as it appears among a node's inputs.
    name: String,
    /// The node after which it has been computed.
    node: String,
}

/// Writes the nodes of one function, or those at the top of a graph.
pub(crate) struct Writer<'a> {
    pub(crate) functions: &'a mut Functions,
    pub(crate) nodes: Vec<NodeDef>,
    function: Option<String>,
    /// The names that are taken, each with the last suffix that was tried on it.
    names: HashMap<String, usize>,
    wires: IdMap<Wire>,
    /// What the names of new nodes start with.
    pub(crate) scope: String,
    /// The nodes that each new one must run after.
    pub(super) after: Vec<String>,
    /// TensorFlow orders no effects by itself, so each effect is made to follow this one, and the
    /// `reads` since.
    last_effect: Option<String>,
    reads: Vec<String>,
}

impl<'a> Writer<'a> {
    pub(crate) fn new(functions: &'a mut Functions) -> Self {
        Self {
            functions,
            nodes: Vec::new(),
            function: None,
            names: HashMap::new(),
            wires: IdMap::default(),
            scope: String::new(),
            after: Vec::new(),
            last_effect: None,
            reads: Vec::new(),
        }
    }

    /// A name like `wanted` that TensorFlow allows and no node has.
    pub(crate) fn unique(&mut self, wanted: &str) -> String {
        let mut base =
            wanted.replace(|c: char| !c.is_ascii_alphanumeric() && !"_-./".contains(c), "_");
        if !base.starts_with(|first: char| first.is_ascii_alphanumeric()) {
            base.insert(0, 'n');
        }
        let mut name = base.clone();
        while self.names.contains_key(&name)
            && let Some(suffix) = self.names.get_mut(&base)
        {
            *suffix += 1;
            name = format!("{base}_{suffix}");
        }
        self.names.insert(name.clone(), 0);
        name
    }

    /// Adds a node under a name from [`unique`](Self::unique).
    pub(crate) fn push(&mut self, name: &str, op: &str, inputs: Vec<String>, attrs: Vec<Attr>) {
        let (name, op) = (name.to_owned(), op.to_owned());
        self.nodes.push(NodeDef { name, op, inputs, attrs, device: String::new() });
    }

    /// Adds a node under a name like `wanted`, and gives that name.
    pub(crate) fn add(
        &mut self,
        wanted: &str,
        op: &str,
        inputs: Vec<String>,
        attrs: Vec<Attr>,
    ) -> String {
        let name = self.unique(wanted);
        self.push(&name, op, inputs, attrs);
        name
    }

    pub(crate) fn constant(&mut self, wanted: &str, value: &Tensor) -> Result<String> {
        let attrs = vec![
            attr("dtype", value.dtype()),
            Attr::new("value", AttrKind::Tensor(to_proto(value)?.into())),
        ];
        Ok(self.add(wanted, "Const", Vec::new(), attrs))
    }

    pub(crate) fn placeholder(&mut self, wanted: &str, tensor: &Tensor) -> String {
        let TensorSpec { dtype, shape } = tensor.spec_unchecked();
        let name = self.add(
            wanted,
            "Placeholder",
            vec![],
            vec![attr("dtype", *dtype), attr("shape", shape)],
        );
        self.define(tensor, &name);
        name
    }

    /// Adds the handle of `variable`, under a name from [`unique`](Self::unique).
    pub(crate) fn variable(&mut self, name: &str, variable: &Variable) {
        let shape = AttrKind::Shape(shape_proto(variable.shape()));
        let attrs = vec![
            attr("dtype", variable.dtype()),
            Attr::new("shape", shape),
            attr("shared_name", name),
        ];
        self.push(name, "VarHandleOp", Vec::new(), attrs);
        self.define(&variable.handle(), name);
    }

    /// Records that `tensor` is the argument `name` or, at the top of a graph, the first output of
    /// the node `name`.
    pub(super) fn define(&mut self, tensor: &Tensor, name: &str) {
        self.define_output(tensor, name.to_owned(), name);
    }

    pub(super) fn define_output(&mut self, tensor: &Tensor, name: String, node: &str) {
        self.wires.insert(tensor.id(), Wire { name, node: node.to_owned() });
    }

    /// The name of an output of a node, as an input names it.
    pub(super) fn output(&self, node: &str, op: &str, index: usize) -> String {
        self.output_with(node, op, &[], index)
    }

    /// As [`output`](Self::output), for an op whose `attrs` say how many outputs have each name.
    fn output_with(&self, node: &str, op: &str, attrs: &[Attr], index: usize) -> String {
        match self.function {
            Some(_) => format!("{node}:{}", output_name(op, attrs, index)),
            None if index == 0 => node.to_owned(),
            None => format!("{node}:{index}"),
        }
    }

    fn wire(&mut self, tensor: &Tensor) -> Result<Wire> {
        if let Some(wire) = self.wires.get(&tensor.id()) {
            return Ok(wire.clone());
        }
        if let Some(variable) = Variable::of_handle(tensor) {
            let name = variable.name();
            return Err(error!(
                InvalidArgument,
                "the variable {name:?} is used, but the exported module does not hold it"
            ));
        }
        let node = self.constant(&format!("{}Const", self.scope), tensor)?;
        self.define_output(tensor, self.output(&node, "Const", 0), &node);
        self.wire(tensor)
    }

    /// The name of `tensor` as an input.
    pub(super) fn input(&mut self, tensor: &Tensor) -> Result<String> {
        Ok(self.wire(tensor)?.name)
    }

    /// The node after which `tensor` has been computed.
    pub(super) fn source(&mut self, tensor: &Tensor) -> Result<String> {
        Ok(self.wire(tensor)?.node)
    }

    /// The inputs that make a node run after the effects so far.
    pub(super) fn after_effects(&self) -> Vec<String> {
        self.after.iter().chain(&self.last_effect).map(|node| format!("^{node}")).collect()
    }

    /// Lets the nodes to come run without the effects so far.
    pub(crate) fn forget_effects(&mut self) {
        (self.last_effect, self.reads) = (None, Vec::new());
    }

    /// Adds a copy of `tensor` that waits for the effects so far, and gives its node's name.
    pub(crate) fn identity(
        &mut self,
        wanted: &str,
        tensor: &Tensor,
        wire: &WireType,
    ) -> Result<String> {
        let inputs = [vec![self.input(tensor)?], self.after_effects()].concat();
        Ok(self.add(wanted, "Identity", inputs, vec![attr("T", Attribute::Type(wire.clone()))]))
    }

    pub(crate) fn body(&mut self, body: &Body) -> Result<()> {
        body.lean().nodes.iter().try_for_each(|node| self.node(node))
    }

    pub(super) fn node(&mut self, node: &Node) -> Result<()> {
        let written = match node.op.downcast::<Raw>() {
            Some(raw) => self.raw(raw, node),
            None => self.expanded(node),
        };
        written.map_err(|error| locate(error, &*node.op, &node.inputs, node.origin))
    }

    fn expanded(&mut self, node: &Node) -> Result<()> {
        let symbolic = || node.inputs.iter().filter(|input| !input.has_value());
        let specs: Vec<_> = owned_specs(&*node.outputs)?;
        let parameters = symbolic().map(|input| Parameter::Tensor(input.spec_unchecked().clone()));
        let export = |stand_ins: Vec<Tensor>| {
            let mut stand_ins = stand_ins.into_iter();
            let input = |input: &Tensor| {
                if input.has_value() { Some(input.clone()) } else { stand_ins.next() }
            };
            let inputs: Vec<_> = node.inputs.iter().filter_map(input).collect();
            Ok((Origin::scope(Some(node.origin), || node.op.export(&inputs, &specs))?.to_vec(), ()))
        };
        let (body, ()) = isolated(|| Body::trace(parameters, export))?;
        let (given, count) = (body.results.len(), specs.len());
        ensure!(
            given == count,
            InvalidArgument,
            "the exported form has {given} outputs, not {count}"
        );
        self.connect(&body.parameters, symbolic())?;
        self.body(&body)?;
        self.connect(&node.outputs, &body.results)
    }

    /// Records that each of `tensors` is the same wire as the corresponding one of `sources`.
    fn connect<'t>(
        &mut self,
        tensors: &[Tensor],
        sources: impl IntoIterator<Item = &'t Tensor>,
    ) -> Result<()> {
        for (tensor, source) in tensors.iter().zip(sources) {
            let wire = self.wire(source)?;
            self.wires.insert(tensor.id(), wire);
        }
        Ok(())
    }

    fn raw(&mut self, raw: &Raw, node: &Node) -> Result<()> {
        let name = self.unique(&format!("{}{}", self.scope, raw.op));
        let (own, kept) =
            node.inputs.split_at(node.inputs.len() - raw.rule.as_ref().map_or(0, |rule| rule.kept));
        let mut inputs = own.iter().map(|input| self.input(input)).collect::<Result<Vec<_>>>()?;
        let purity = node.op.purity();
        match purity {
            Purity::Pure => inputs.extend(self.after.iter().map(|node| format!("^{node}"))),
            Purity::Reads | Purity::Changes => inputs.extend(self.after_effects()),
        }
        if purity == Purity::Reads {
            self.reads.push(name.clone());
        } else if purity == Purity::Changes {
            inputs.extend(self.reads.drain(..).map(|read| format!("^{read}")));
            self.last_effect = Some(name.clone());
        }

        // Many loops have the same condition, which TensorFlow rewrites to suit the body.
        for (_, value) in &raw.attrs {
            if let Attribute::Function(function) = value {
                self.functions.take_in(function);
            }
        }
        let written = |(name, value): &(String, Attribute)| {
            attr_with_functions(name, value, |function| self.functions.add(name, function))
        };
        let mut attrs = raw.attrs.iter().map(written).collect::<Result<Vec<_>>>()?;
        if let Some(rule) = &raw.rule {
            attrs.push(attr("_gradient_op_type", &*self.register(rule, kept)?));
        }
        for (index, output) in node.outputs.iter().enumerate().filter(|_| !raw.gives_token) {
            self.define_output(output, self.output_with(&name, raw.op, &attrs, index), &name);
        }
        self.push(&name, raw.op, inputs, attrs);
        Ok(())
    }

    /// Stores a gradient function, and returns the name by which a node asks for it. Only a
    /// function's nodes can have one. Elsewhere the name is left unregistered, so that asking for
    /// the gradient is an error.
    fn register(&mut self, rule: &GradientFunction, kept: &[Tensor]) -> Result<String> {
        let Some(host) = self.function.clone() else { return Ok("CustomGradient-0".into()) };
        let name = self.functions.add("gradient", &rule.function)?;
        let op_type = format!("CustomGradient-{}", self.functions.count);
        let capture = |kept| Ok(self.identity("kept", kept, &WireType::of(kept))? + ":0");
        let captures = kept.iter().map(capture).collect::<Result<_>>()?;
        let cotangents =
            rule.function.inputs[..rule.gives.len()].iter().map(WireType::spec).collect();
        let mut given = rule.function.outputs.iter().map(WireType::spec);
        let gradients =
            rule.gives.iter().map(|&gives| gives.then(|| given.next()).flatten()).collect();
        let registered = RegisteredGradient { gradient: name.clone(), op_type: op_type.clone() };
        self.functions.library.registered_gradients.push(registered);
        self.functions.gradients.push(StoredGradient {
            name,
            cotangents,
            gradients,
            host,
            captures,
        });
        Ok(op_type)
    }
}
