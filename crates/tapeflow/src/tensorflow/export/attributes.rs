//! The engine's attributes and types as TensorFlow's messages.

use tapeflow_formats::DataType;
use tapeflow_formats::proto::{Attr, AttrKind, AttrList, FunctionName};

use crate::Result;
use crate::engine::graph::{Attribute, Subgraph, WireType};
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
        Attribute::Bool(flag) => AttrKind::Bool(*flag),
        Attribute::Int(number) => AttrKind::Int(*number),
        Attribute::Ints(numbers) => {
            list(AttrList { ints: numbers.iter().map(|&number| number as i64).collect(), ..empty })
        }
        Attribute::Text(text) => AttrKind::Text(text.clone().into()),
        Attribute::Type(wire) => AttrKind::DType(type_number(wire)),
        Attribute::Types(wires) => {
            list(AttrList { dtypes: wires.iter().map(type_number).collect(), ..empty })
        }
        Attribute::Shape(shape) => AttrKind::Shape(shape_proto(Some(shape))),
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
