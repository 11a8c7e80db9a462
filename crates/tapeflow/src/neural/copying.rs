//! What a module needs in order to copy itself.

use std::any::{Any, type_name};
use std::collections::HashMap;

use crate::engine::error::{ensure, error};
use crate::{Error, Result, Variable, executing_eagerly};

/// One copy of a model that is under way.
pub struct Copier {
    /// The names that lead to the part that is being copied.
    path: Vec<String>,
    twins: HashMap<Variable, Variable>,
}

impl Copier {
    /// Runs `copy`, and then gives all the new variables their values, which are of one moment.
    pub(super) fn run<R>(copy: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        ensure!(
            executing_eagerly(),
            InvalidArgument,
            "a module cannot be copied inside a trace or `Graph::build`; copy it before"
        );
        let mut copier = Self { path: Vec::new(), twins: HashMap::new() };
        let copied = copy(&mut copier)?;
        Variable::fill_twins(copier.twins.iter()).map(|()| copied)
    }

    /// The one copy of `variable`, however many parts hold it.
    pub(super) fn twin(&mut self, variable: &Variable) -> Variable {
        self.twins.entry(variable.clone()).or_insert_with(|| variable.empty_twin()).clone()
    }

    /// Runs `copy` for the part called `name`.
    pub(super) fn within<R>(&mut self, name: &str, copy: impl FnOnce(&mut Self) -> R) -> R {
        self.path.push(name.into());
        let copied = copy(self);
        self.path.pop();
        copied
    }

    /// The error for the present part, which is a `T`.
    pub(super) fn refusal<T: ?Sized>(&self, cause: &str) -> Error {
        self.refusal_of(type_name::<T>(), cause)
    }

    fn refusal_of(&self, kind: &str, cause: &str) -> Error {
        let part = match self.path.is_empty() {
            true => format!("a `{kind}`"),
            false => format!("{:?}, a `{kind}`,", self.path.join("/")),
        };
        error!(
            Unsupported,
            "{part} cannot be copied, since {cause}; make a second model, and fill it with \
             `assign_from`"
        )
    }
}

/// The copy of a module, with its type hidden so that `Module` can be a trait object.
pub struct Copied(Box<dyn Any>);

impl Copied {
    /// Hides the type of `module`.
    pub fn new<M: 'static>(module: M) -> Self {
        Self::boxed(Box::new(module))
    }

    pub(super) fn boxed<M: ?Sized + 'static>(module: Box<M>) -> Self {
        Self(Box::new(module))
    }

    /// The module, if it is an `M`.
    pub(super) fn open<M: ?Sized + 'static>(self) -> Option<Box<M>> {
        self.0.downcast().ok().map(|module| *module)
    }
}

/// A skipped field, with its name. The compiler takes the inherent method if the field is `Clone`,
/// and that of [`NotClone`] otherwise, so the derive need not know.
pub struct Skipped<'a, T>(pub &'a T, pub &'static str);

impl<T: Clone> Skipped<'_, T> {
    /// A clone of the field.
    pub fn clone_field(&self, _: &mut Copier) -> Result<T> {
        Ok(self.0.clone())
    }
}

/// What is done for a [`Skipped`] field that cannot be cloned.
pub trait NotClone<T> {
    /// The error that says so.
    fn clone_field(&self, copier: &mut Copier) -> Result<T>;
}

impl<T> NotClone<T> for Skipped<'_, T> {
    fn clone_field(&self, copier: &mut Copier) -> Result<T> {
        Err(copier.within(self.1, |copier| copier.refusal::<T>("it is skipped and not `Clone`")))
    }
}
