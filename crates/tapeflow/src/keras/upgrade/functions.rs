//! TensorFlow's functions in a model of Keras 2, as nodes of `keras.ops`.

use serde_json::{Map, Value, json};

use crate::keras::layers::{module_of_operation, operation_called};

/// TensorFlow's functions, by the last part of their names, with the operation that each is and its
/// arguments. An argument after `:` becomes the operation's option or argument of that name.
const FUNCTIONS: &str = "
    add=Add,x:x1,y:x2 subtract=Subtract,x:x1,y:x2 multiply=Multiply,x:x1,y:x2
    truediv=TrueDivide,x:x1,y:x2 divide=Divide,x:x1,y:x2 pow=Power,x:x1,y:x2
    maximum=Maximum,x:x1,y:x2 minimum=Minimum,x:x1,y:x2 matmul=Matmul,a:x1,b:x2
    equal=Equal,x:x1,y:x2 eq=Equal,self:x1,other:x2 not_equal=NotEqual,x:x1,y:x2
    ne=NotEqual,self:x1,other:x2 less=Less,x:x1,y:x2 greater=Greater,x:x1,y:x2
    less_equal=LessEqual,x:x1,y:x2 greater_equal=GreaterEqual,x:x1,y:x2
    logical_and=LogicalAnd,x:x1,y:x2 logical_or=LogicalOr,x:x1,y:x2 logical_not=LogicalNot,x
    where=Where,condition,x:x1,y:x2 bias_add=Add,value:x1,bias:x2 negative=Negative,x abs=Absolute,x
    square=Square,x sqrt=Sqrt,x rsqrt=Rsqrt,x exp=Exp,x log=Log,x sin=Sin,x cos=Cos,x tanh=Tanh,x
    sigmoid=Sigmoid,x relu=Relu,features:x relu6=Relu6,features:x silu=Silu,features:x
    softmax=Softmax,logits:x,axis cast=Cast,x,dtype concat=Concatenate,values:xs,axis
    stack=Stack,values:x,axis expand_dims=ExpandDims,input:x,axis squeeze=Squeeze,input:x,axis
    reshape=Reshape,tensor:x,shape:newshape transpose=Transpose,a:x,perm:axes
    split=Split,value:x,num_or_size_splits:indices_or_sections,axis
    clip_by_value=Clip,t:x,clip_value_min:x_min,clip_value_max:x_max
    reduce_sum=Sum,input_tensor:x,axis,keepdims reduce_mean=Mean,input_tensor:x,axis,keepdims
    reduce_max=Max,input_tensor:x,axis,keepdims reduce_min=Min,input_tensor:x,axis,keepdims
    l2_normalize=Normalize,x,axis stop_gradient=StopGradient,input:variable
    getitem=GetItem,tensor:x,slice_spec:key";

/// The node of `keras.ops` for a function of TensorFlow. What has no counterpart keeps its name,
/// for the survey to refuse.
pub(super) fn operation(layer: &Value, node: &Value) -> Value {
    let function = layer["config"]["function"].as_str().unwrap_or_default();
    let short = function.rsplit('.').next().unwrap_or_default();
    let row =
        FUNCTIONS.split_whitespace().find_map(|row| row.strip_prefix(short)?.strip_prefix('='));
    let mut words = row.unwrap_or(function).split(',');
    let class = words.next().unwrap_or_default();
    let renames: Vec<_> = words.map(|word| word.split_once(':').unwrap_or((word, word))).collect();
    let arguments = operation_called(class).map_or("", |own| own.arguments);

    let mut options = Map::from_iter([("name".to_owned(), layer["name"].clone())]);
    let mut named = Map::new();
    let given =
        node["kwargs"].as_object().into_iter().flatten().map(|(name, value)| (&**name, value));
    // Each of TensorFlow's flags is off by default, and so means nothing then.
    let is_telling =
        |(name, value): &(&str, &Value)| *name != "name" && !value.is_null() && **value != false;
    for (old, value) in given.filter(is_telling) {
        let name = renames.iter().find(|own| own.0 == old).map_or(old, |own| own.1);
        let is_argument = arguments.split(' ').any(|own| own == name);
        if is_argument { &mut named } else { &mut options }.insert(name.to_owned(), value.clone());
    }
    match class {
        "Softmax" => _ = options.entry("axis").or_insert((-1).into()),
        "Stack" | "Split" => _ = options.entry("axis").or_insert(0.into()),
        _ => {}
    }
    // TensorFlow takes the parts' sizes, and Keras the places between them.
    if let Some(Value::Array(sizes)) = options.get_mut("indices_or_sections") {
        let ends = sizes.iter().scan(0i64, |end, size| {
            *end = end.saturating_add(size.as_i64().filter(|&size| size >= 0)?);
            Some(Value::from(*end))
        });
        let mut ends: Vec<_> = ends.collect();
        ends.resize(sizes.len().saturating_sub(1), Value::Null);
        *sizes = ends;
    }
    let later = arguments.split(' ').skip(1).map_while(|name| named.remove(name));
    let args: Vec<_> = [node["args"][0].clone()].into_iter().chain(later).collect();
    json!({
        "module": module_of_operation(class).unwrap_or("keras.src.ops".to_owned()),
        "class_name": class,
        "registered_name": class,
        "name": layer["name"],
        "config": options,
        "inbound_nodes": [{"args": args, "kwargs": named}],
    })
}
