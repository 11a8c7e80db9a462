//! The engine's attributes and types as TensorFlow's messages.

use tapeflow_formats::DataType;
use tapeflow_formats::proto::{Attr, AttrKind, AttrList, FunctionName};

use crate::Result;
use crate::engine::graph::{Attribute, Subgraph, WireType};
use crate::engine::op::Setting;
use crate::tensorflow::{dtype_number, shape_proto};

pub(super) fn type_number(wire: &WireType) -> i32 {
    match wire {
        WireType::Tensor(spec) => dtype_number(spec.dtype),
        WireType::Handle(_) => DataType::RESOURCE,
        WireType::List => DataType::VARIANT,
    }
}

/// The message for an attribute that names no function.
pub(crate) fn attr(name: &str, value: impl Into<Attribute>) -> Attr {
    let add_function = |_: &Subgraph| unreachable!("only a `Raw` op names functions");
    attr_with_functions(name, &value.into(), add_function).expect("no function was written")
}

/// The message for an attribute. `add_function` writes a function, and gives its name.
pub(super) fn attr_with_functions(
    name: &str,
    value: &Attribute,
    mut add_function: impl FnMut(&Subgraph) -> Result<String>,
) -> Result<Attr> {
    let mut named = |function| add_function(function).map(|name| FunctionName { name });
    let (list, empty) = (|list: AttrList| AttrKind::List(list.into()), AttrList::default());
    let kind = match value {
        Attribute::Plain(setting) => plain(setting),
        Attribute::Type(wire) => AttrKind::DType(type_number(wire)),
        Attribute::Types(wires) => {
            list(AttrList { dtypes: wires.iter().map(type_number).collect(), ..empty })
        }
        Attribute::Shapes(wires) => {
            let shapes = wires.iter().map(|wire| shape_proto(Some(&wire.spec().shape))).collect();
            list(AttrList { shapes, ..empty })
        }
        Attribute::Function(function) => AttrKind::Function(named(function)?),
        Attribute::Functions(functions) => list(AttrList {
            functions: functions.iter().map(named).collect::<Result<_>>()?,
            ..empty
        }),
    };
    Ok(Attr::new(name, kind))
}

fn plain(setting: &Setting) -> AttrKind {
    match setting {
        Setting::Bool(flag) => AttrKind::Bool(*flag),
        Setting::Int(number) => AttrKind::Int(*number),
        Setting::Float(number) => AttrKind::Float(number.get() as f32),
        Setting::Text(bytes) => AttrKind::Text(bytes.clone().into()),
        Setting::Type(dtype) => AttrKind::DType(dtype_number(*dtype)),
        Setting::Shape(shape) => AttrKind::Shape(shape_proto(shape.as_ref())),
        Setting::List(items) => {
            let mut list = AttrList::default();
            for item in items {
                match plain(item) {
                    AttrKind::Int(number) => list.ints.push(number),
                    AttrKind::Float(number) => list.floats.push(number),
                    AttrKind::Text(bytes) => list.texts.push(bytes),
                    AttrKind::DType(number) => list.dtypes.push(number),
                    AttrKind::Shape(shape) => list.shapes.push(shape),
                    _ => unreachable!("no op has a list of flags or of lists"),
                }
            }
            AttrKind::List(list.into())
        }
    }
}
