//! Finding the variables of a model.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;

use crate::engine::nest::for_tuples;
use crate::engine::random::Generator;
use crate::{DType, Variable};

/// Something that holds variables. Derive it.
///
/// Each field must be a module too, or be marked `#[module(skip)]`. Variables and layers are
/// modules, and so are vectors, arrays, tuples, options, boxes and maps of modules. Numbers and
/// strings are settings: modules that hold no variables, and are not saved.
///
/// ```
/// use tapeflow::layers::Dense;
/// use tapeflow::{self as tf, Module, Tensor};
///
/// #[derive(Module)]
/// struct Mlp {
///     layers: Vec<Dense>,
///     #[module(skip)]
///     activation: fn(Tensor) -> Tensor,
/// }
///
/// let mlp = Mlp { layers: vec![Dense::new(4, 8)?, Dense::new(8, 1)?], activation: tf::tanh };
///
/// assert_eq!(mlp.trainable_variables().len(), 4);
/// assert_eq!(mlp.named_variables()[3].0, "layers/1/bias");
/// # Ok::<(), tf::Error>(())
/// ```
///
/// A tensor is no module, since a restore could not replace it. Keep one that is to be saved in a
/// variable that is not trainable, and skip one that the program makes anew.
///
/// ```compile_fail,E0277
/// #[derive(tapeflow::Module)]
/// struct Projection {
///     table: tapeflow::Tensor,
/// }
/// ```
#[diagnostic::on_unimplemented(
    note = "a checkpoint keeps only variables: hold a tensor that is to be saved in a `Variable`, \
            or mark the field `#[module(skip)]`"
)]
pub trait Module {
    /// Calls `visit` with the name of each direct part and the part, always in the same order.
    fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module));

    /// This module, if it is itself a variable.
    fn as_variable(&self) -> Option<&Variable> {
        None
    }

    /// This module, if it keeps slots for other variables.
    #[doc(hidden)]
    fn as_slot_keeper(&self) -> Option<&dyn SlotKeeper> {
        None
    }

    /// Identifies this module while it is alive, so that a walk over the children can detect a
    /// cycle.
    #[doc(hidden)]
    fn address(&self) -> Address {
        (std::ptr::from_ref(self).addr(), std::any::type_name::<Self>())
    }

    /// Every variable with its path, depth first. A shared variable is listed once, at its first
    /// path.
    fn named_variables(&self) -> Vec<(String, Variable)> {
        let mut found = Vec::new();
        collect(self, "", &mut Vec::new(), &mut found);
        let mut seen = HashSet::new();
        found.retain(|(_, variable)| seen.insert(variable.id()));
        found
    }

    /// Every variable, once, in the order of [`named_variables`](Self::named_variables).
    fn variables(&self) -> Vec<Variable> {
        self.named_variables().into_iter().map(|(_, variable)| variable).collect()
    }

    /// Those of [`variables`](Self::variables) that are trainable.
    fn trainable_variables(&self) -> Vec<Variable> {
        self.variables().into_iter().filter(Variable::trainable).collect()
    }

    /// With `false`, freezes the trainable variables: tapes do not watch them, optimizers leave
    /// them alone, and batch normalisation runs as in inference. With `true`, thaws them again.
    fn set_trainable(&self, trainable: bool) {
        self.variables().iter().for_each(|variable| variable.set_frozen(!trainable));
    }
}

/// A module that keeps state for variables that are not its own, as an optimizer does.
pub trait SlotKeeper {
    /// Every slot, always in the same order.
    fn slots(&self) -> Vec<Slot<'_>>;

    /// The numbers that TensorFlow expects to find beside the slots in a checkpoint.
    fn hyperparameters(&self) -> Vec<(&'static str, f64)>;
}

/// A variable that is kept for another, such as Adam's `m` for a weight.
pub struct Slot<'a> {
    pub(crate) name: &'static str,
    pub(crate) variable: &'a Variable,
    /// The variable that the slot is kept for.
    pub(crate) owner: &'a Variable,
    /// The owner's place among the variables that the keeper serves.
    pub(crate) owner_index: usize,
}

/// A module's place in memory and its type. The place alone is also that of its first field.
pub(crate) type Address = (usize, &'static str);

fn collect<M: Module + ?Sized>(
    module: &M,
    path: &str,
    ancestors: &mut Vec<Address>,
    found: &mut Vec<(String, Variable)>,
) {
    if ancestors.contains(&module.address()) {
        return;
    }
    let within =
        |name: &str| if path.is_empty() { name.to_owned() } else { format!("{path}/{name}") };
    found.extend(module.as_variable().map(|variable| (path.to_owned(), variable.clone())));
    ancestors.push(module.address());
    module.children(&mut |name, child| collect(child, &within(name), ancestors, found));
    ancestors.pop();
    for slot in module.as_slot_keeper().into_iter().flat_map(SlotKeeper::slots) {
        let path = within(&format!("slots/{}/{}", slot.owner_index, slot.name));
        found.push((path, slot.variable.clone()));
    }
}

impl Module for Variable {
    fn children(&self, _: &mut dyn FnMut(&str, &dyn Module)) {}

    fn as_variable(&self) -> Option<&Variable> {
        Some(self)
    }
}

impl Module for Generator {
    fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
        visit("state", self.state());
    }
}

macro_rules! without_variables {
    ($($type:ty),*) => {$(
        impl Module for $type {
            fn children(&self, _: &mut dyn FnMut(&str, &dyn Module)) {}
        }
    )*};
}
without_variables!(
    (),
    bool,
    i8,
    i16,
    i32,
    i64,
    isize,
    u8,
    u16,
    u32,
    u64,
    usize,
    f32,
    f64,
    str,
    String,
    DType
);

macro_rules! pointers {
    ($($type:ty),*) => {$(
        impl<M: Module + ?Sized> Module for $type {
            fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
                M::children(self, visit);
            }

            fn as_variable(&self) -> Option<&Variable> {
                M::as_variable(self)
            }

            fn as_slot_keeper(&self) -> Option<&dyn SlotKeeper> {
                M::as_slot_keeper(self)
            }

            fn address(&self) -> Address {
                M::address(self)
            }

            fn named_variables(&self) -> Vec<(String, Variable)> {
                M::named_variables(self)
            }
        }
    )*};
}
pointers!(&M, Box<M>, Rc<M>, Arc<M>);

impl<M: Module> Module for Option<M> {
    fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
        self.iter().for_each(|module| module.children(visit));
    }

    fn as_variable(&self) -> Option<&Variable> {
        self.as_ref()?.as_variable()
    }

    fn as_slot_keeper(&self) -> Option<&dyn SlotKeeper> {
        self.as_ref()?.as_slot_keeper()
    }

    fn address(&self) -> Address {
        self.as_ref().map_or((0, "None"), M::address)
    }
}

macro_rules! lists {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<M: Module, $($generics)*> Module for $type {
            fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
                for (index, module) in self.iter().enumerate() {
                    visit(&index.to_string(), module);
                }
            }
        }
    )*};
}
lists!([] [M], [] Vec<M>, [const N: usize] [M; N]);

impl<K: Display, M: Module> Module for BTreeMap<K, M> {
    fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
        self.iter().for_each(|(key, module)| visit(&key.to_string(), module));
    }
}

/// Visits its entries in the order of their keys.
impl<K: Display + Ord, M: Module, S> Module for HashMap<K, M, S> {
    fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
        self.iter().collect::<BTreeMap<_, _>>().children(visit);
    }
}

macro_rules! tuple {
    ($($part:ident $field:tt),*) => {
        impl<$($part: Module),*> Module for ($($part,)*) {
            fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
                $(visit(stringify!($field), &self.$field);)*
            }
        }
    };
}
for_tuples!(tuple);
