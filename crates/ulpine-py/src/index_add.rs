//! `index_add` and `IndexPlan`.

use pyo3::prelude::*;
use ulpine::{IndexAdd, IndexPlan};

use crate::arrays::Call;
use crate::error::Result;
use crate::sparse::{call_on, exported};

type Object<'py> = Bound<'py, PyAny>;

/// The vector `index`, checked against `targets` rows and sorted, for any number of calls of `index_add`.
///
/// Those calls never wait for the GPU, so a graph can capture them. It is a copy: later changes to `index` do not
/// reach it. `device` names where to keep a host array.
#[pyclass(frozen, name = "IndexPlan", module = "ulpine")]
struct PyIndexPlan(IndexPlan);

#[pymethods]
impl PyIndexPlan {
    #[new]
    #[pyo3(signature = (index, targets, *, device=None))]
    fn new(index: &Object<'_>, targets: usize, device: Option<&str>) -> Result<Self> {
        let call = Call::new("index", index, device)?;
        let index = call.read("index", index)?;
        call.run(|| IndexPlan::new(&index, targets)).map(PyIndexPlan)
    }

    /// How many indices are less than each of 0 to `targets`, as int32 in the same kind of array as `like`.
    fn offsets<'py>(&self, like: &Object<'py>) -> Result<Object<'py>> {
        crate::error::require!(self.0.sources() <= i32::MAX as usize, Value, "{:?} has too many for int32", self.0);
        exported(like, self.0.offsets().untyped())
    }

    /// It never changes, so a copy of whatever holds it can share it.
    fn __deepcopy__(this: Py<Self>, _memo: &Object<'_>) -> Py<Self> {
        this
    }

    fn __repr__(&self) -> String {
        format!("<ulpine.IndexPlan: {:?}>", self.0)
    }
}

/// Adds `alpha * source[i]` to `target[index[i]]` for each `i`, in place, and returns `target`.
///
/// The bits are the same in every run. `index` is a vector of 32- or 64-bit integers, or an
/// `IndexPlan`. An index out of range raises IndexError before anything is written. `device` names where to add host
/// arrays.
#[pyfunction]
#[pyo3(signature = (target, index, source, *, alpha=1.0, determinism=None, device=None))]
fn index_add<'py>(
    target: &Object<'py>,
    index: &Object<'py>,
    source: &Object<'py>,
    alpha: f64,
    determinism: Option<&str>,
    device: Option<&str>,
) -> Result<Object<'py>> {
    let scatter = IndexAdd::new().alpha(alpha).settings(crate::policy::settings(None, determinism)?);
    let plan = index.cast_exact::<PyIndexPlan>().ok().map(Bound::get);
    let call = match (plan, device) {
        (Some(plan), None) => call_on(plan.0.device(), "target", target)?,
        _ => Call::new("target", target, device)?,
    };
    let (mut out, source) = (call.write("target", target)?, call.read("source", source)?);
    if let Some(PyIndexPlan(plan)) = plan {
        call.run(|| scatter.run_planned(&mut out, plan, &source))?;
    } else {
        let index = call.read("index", index)?;
        call.run(|| scatter.run(&mut out, &index, &source))?;
    }
    Ok(target.clone())
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PyIndexPlan>()?;
    module.add_function(wrap_pyfunction!(index_add, module)?)
}
