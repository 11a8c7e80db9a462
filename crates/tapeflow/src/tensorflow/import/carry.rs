//! Carrying TensorFlow's values through our branches and loops, which take only tensors.

use std::sync::Arc;

use super::list::{List, ListForm, least};
use super::value::Value;
use crate::engine::error::{bail, ensure};
use crate::{Result, Tensor, TensorSpec};

/// How a list of values is laid out as tensors. It is `None` until the first values have been seen.
#[derive(Default)]
pub(super) struct Forms(Option<Vec<Form>>);

enum Form {
    /// A value that is the same in every branch or iteration, and so need not be carried.
    Fixed(Value),
    Tensor(TensorSpec),
    List(ListForm),
    Optional(Forms),
}

impl Forms {
    /// Makes room for `values`, and says whether what has been packed before no longer fits.
    pub(super) fn widen(&mut self, values: &[Value]) -> Result<bool> {
        let Some(forms) = &mut self.0 else {
            self.0 = Some(values.iter().map(Form::of).collect::<Result<_>>()?);
            return Ok(false);
        };
        let (before, now) = (forms.len(), values.len());
        ensure!(before == now, Damaged, "a branch or a loop gives {before} values and then {now}");
        forms
            .iter_mut()
            .zip(values)
            .try_fold(false, |changed, (form, value)| Ok(form.widen(value)? | changed))
    }

    /// The tensors of `values`, with stand-ins for those that are dead or missing.
    pub(super) fn pack(&self, values: &[Value]) -> Result<Vec<Tensor>> {
        let mut tensors = Vec::new();
        for (place, form) in self.0.iter().flatten().enumerate() {
            match (form, values.get(place).unwrap_or(&Value::Dead)) {
                (Form::Fixed(_), _) => {}
                (Form::Tensor(spec), Value::Dead) => tensors.push(least(spec)),
                (Form::Tensor(_), value) => tensors.push(value.tensor()),
                (Form::List(form), Value::List(list)) => tensors.extend(form.pack(Some(list))?),
                (Form::List(form), _) => tensors.extend(form.pack(None)?),
                (Form::Optional(forms), Value::Optional(parts)) => {
                    tensors.extend(forms.pack(parts)?)
                }
                (Form::Optional(forms), _) => tensors.extend(forms.pack(&[])?),
            }
        }
        Ok(tensors)
    }

    pub(super) fn unpack(&self, tensors: Vec<Tensor>) -> Vec<Value> {
        let mut tensors = tensors.into_iter();
        self.refill(&mut || tensors.next().expect("the tensors were packed in this form"))
    }

    fn refill(&self, next: &mut dyn FnMut() -> Tensor) -> Vec<Value> {
        let value = |form: &Form| match form {
            Form::Fixed(value) => value.clone(),
            Form::Tensor(_) => next().into(),
            Form::List(form) => List::unpack(form, next).into(),
            Form::Optional(forms) => Value::Optional(forms.refill(next)),
        };
        self.0.iter().flatten().map(value).collect()
    }
}

impl Form {
    fn of(value: &Value) -> Result<Self> {
        Ok(match value {
            Value::Tensor(tensor) => Self::Tensor(tensor.spec()?.clone()),
            Value::List(list) => Self::List(ListForm::of(list)?),
            Value::Optional(parts) if !parts.is_empty() => {
                let mut forms = Forms::default();
                forms.widen(parts)?;
                Self::Optional(forms)
            }
            Value::Done(_) => Self::Fixed(Value::Done(None)),
            other => Self::Fixed(other.clone()),
        })
    }

    fn widen(&mut self, value: &Value) -> Result<bool> {
        *self = match (&mut *self, value) {
            (_, Value::Dead)
            | (Self::Tensor(_), _)
            | (Self::Fixed(Value::Done(_)), Value::Done(_)) => return Ok(false),
            (_, Value::Optional(parts)) if parts.is_empty() => return Ok(false),
            (Self::List(form), Value::List(list)) => return form.widen(list),
            (Self::Optional(forms), Value::Optional(parts)) => return forms.widen(parts),
            (Self::Fixed(Value::Variable(a)), Value::Variable(b)) if a == b => return Ok(false),
            (Self::Fixed(Value::Table(a)), Value::Table(b)) if Arc::ptr_eq(a, b) => {
                return Ok(false);
            }
            (Self::Fixed(Value::Variable(variable)), Value::Variable(_) | Value::Tensor(_)) => {
                Self::Tensor(variable.traced_spec()?)
            }
            (Self::Fixed(Value::Dead), _)
            | (Self::Fixed(Value::Optional(_)), Value::Optional(_)) => Self::of(value)?,
            _ => bail!(Unsupported, "the kind of a value depends on a branch or a loop"),
        };
        Ok(true)
    }
}
