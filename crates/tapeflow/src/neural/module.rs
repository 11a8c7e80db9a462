//! Finding, copying and assigning the variables of a model.

use std::collections::HashSet;
use std::fmt::Display;

use super::copying::{Copied, Copier};
use crate::engine::error::{bail, ensure};
use crate::engine::op::try_compose;
use crate::engine::random::Generator;
use crate::{Result, Tensor, Variable};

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
    message = "`{Self}` is not a module",
    label = "expected a layer, a variable, a number, or a struct or a collection of those",
    note = "for a struct of your own, write `#[derive(tapeflow::Module)]`",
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

    /// This module's part of a [`copy`](Self::copy).
    #[doc(hidden)]
    fn copy_with(&self, copier: &mut Copier) -> Result<Copied>
    where
        Self: 'static,
    {
        Err(copier.refusal::<Self>("it does not derive `Module`, or only borrows one"))
    }

    /// Every variable with its path, depth first. A shared variable is listed once, at its first
    /// path.
    fn named_variables(&self) -> Vec<(String, Variable)> {
        distinct_variables(&self)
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
    ///
    /// A traced function follows this, by tracing again. The ops that are already in a
    /// [`Graph`](crate::Graph) do not, and a checkpoint does not keep it.
    fn set_trainable(&self, trainable: bool) {
        self.variables().iter().for_each(|variable| variable.set_frozen(!trainable));
    }

    /// A module like this one, with variables of its own that start from the same values. They have
    /// the same names, devices, regularisers and constraints, and are frozen and tied alike.
    ///
    /// Skipped fields are cloned, so a variable in one is shared with the original. It is an error
    /// if one is not `Clone`, if a part is a trait object, or if its `Module` is written by hand.
    ///
    /// ```
    /// use tapeflow::{self as tf, Module, layers::Dense};
    ///
    /// let online = Dense::new(1, 1)?;
    /// let target = online.copy()?;
    ///
    /// online.kernel().assign([[7.0]])?;
    /// assert_ne!(target.kernel().value().to_vec::<f32>()?, [7.0]);
    ///
    /// target.assign_from(&online)?;
    /// assert_eq!(target.kernel().value().to_vec::<f32>()?, [7.0]);
    /// # Ok::<(), tf::Error>(())
    /// ```
    #[track_caller]
    fn copy(&self) -> Result<Self>
    where
        Self: Sized + 'static,
    {
        try_compose("Copy", [], |[]| Copier::run(|copier| Ok(*copy_boxed(self, copier)?)))
    }

    /// The values of the weights at one moment. Those are the [`variables`](Self::variables) that
    /// hold floats or complex numbers, so as in Keras the state of a random stream is none. No
    /// gradient flows through the values.
    #[track_caller]
    fn get_weights(&self) -> Result<Vec<Tensor>> {
        let weights: Vec<_> = named_weights(self).into_iter().map(|(_, weight)| weight).collect();
        try_compose("GetWeights", [], |[]| Variable::snapshots(&weights))
    }

    /// Gives the [weights](Self::get_weights) these values, in order, or else fails and changes
    /// none.
    #[track_caller]
    fn set_weights(&self, weights: &[Tensor]) -> Result<()> {
        try_compose("SetWeights", [], |[]| assign(named_weights(self), weights))
    }

    /// Gives each variable the value that it has in `other`, or else fails and changes none. Both
    /// must have the same [paths](Self::named_variables).
    #[track_caller]
    fn assign_from(&self, other: &dyn Module) -> Result<()> {
        try_compose("AssignFrom", [], |[]| {
            let own = self.named_variables();
            let (paths, theirs): (Vec<_>, Vec<_>) = other.named_variables().into_iter().unzip();
            check_paths(&own, &paths)?;
            assign(own, &Variable::snapshots(&theirs)?)
        })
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

fn distinct_variables(module: &dyn Module) -> Vec<(String, Variable)> {
    let (mut found, mut seen) = (Vec::new(), HashSet::new());
    collect(module, "", &mut Vec::new(), &mut found);
    found.retain(|(_, variable)| seen.insert(variable.id()));
    found
}

fn collect(
    module: &dyn Module,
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

fn named_weights(module: &(impl Module + ?Sized)) -> Vec<(String, Variable)> {
    let mut weights = module.named_variables();
    weights.retain(|(_, variable)| variable.dtype().is_differentiable());
    weights
}

fn check_paths(own: &[(String, Variable)], theirs: &[String]) -> Result<()> {
    let shown = |path: Option<&String>| path.map_or("no more".into(), |path| format!("{path:?}"));
    for index in 0..own.len().max(theirs.len()) {
        let (own, theirs) = (own.get(index).map(|(path, _)| path), theirs.get(index));
        if own != theirs {
            let (own, theirs) = (shown(own), shown(theirs));
            bail!(InvalidArgument, "this module has {own} where the other has {theirs}");
        }
    }
    Ok(())
}

fn assign(variables: Vec<(String, Variable)>, values: &[Tensor]) -> Result<()> {
    let (count, given) = (variables.len(), values.len());
    ensure!(count == given, InvalidArgument, "there are {given} values for {count} variables");
    let mut assignments = Vec::new();
    for ((path, variable), value) in variables.into_iter().zip(values) {
        let fits = variable.check_fit(value.spec()?, "a value of the variable");
        fits.map_err(|error| error.within(format_args!("{path:?}")))?;
        assignments.push((variable, value.clone()));
    }
    Variable::assign_together(&assignments)
}

/// A copy of `module`, which is an `M`. That may be a slice.
pub(super) fn copy_boxed<M: ?Sized + 'static>(
    module: &(impl Module + ?Sized + 'static),
    copier: &mut Copier,
) -> Result<Box<M>> {
    module.copy_with(copier)?.open().ok_or_else(|| copier.refusal::<M>("it is a trait object"))
}

/// A copy of `part`, which its parent calls `name`.
pub(super) fn copy_part<M: Module + 'static>(
    name: impl Display,
    part: &M,
    copier: &mut Copier,
) -> Result<M> {
    copy_field(&name.to_string(), part, copier)
}

/// A copy of `field`, which is an `M`. It is passed as to [`Module::children`], so that the compiler
/// reports a field that is no module only once.
pub fn copy_field<'a: 'static, M: 'static>(
    name: &str,
    field: &(dyn Module + 'a),
    copier: &mut Copier,
) -> Result<M> {
    copier.within(name, |copier| Ok(*copy_boxed(field, copier)?))
}

impl Module for Variable {
    fn children(&self, _: &mut dyn FnMut(&str, &dyn Module)) {}

    fn as_variable(&self) -> Option<&Variable> {
        Some(self)
    }

    fn copy_with(&self, copier: &mut Copier) -> Result<Copied> {
        Ok(Copied::new(copier.twin(self)))
    }
}

impl Module for Generator {
    fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
        visit("state", self.state());
    }

    fn copy_with(&self, copier: &mut Copier) -> Result<Copied> {
        Ok(Copied::new(Self::with_state(copier.twin(self.state()))))
    }
}
