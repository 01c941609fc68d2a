//! `copy`.

use pyo3::prelude::*;

use crate::arrays::Call;
use crate::error::Result;

/// The elements of `x`, whatever its strides, in a new row-major array of its kind, or broadcast into `out`.
#[pyfunction]
#[pyo3(signature = (x, *, out=None))]
fn copy<'py>(x: &Bound<'py, PyAny>, out: Option<&Bound<'py, PyAny>>) -> Result<Bound<'py, PyAny>> {
    let call = Call::new("x", x, None)?;
    let x = call.read("x", x)?;
    let (result, mut out) = call.output(out, x.shape(), x.dtype())?;
    call.run_bounded(|| ulpine::copy_into(&mut out, &x)).map(|()| result)
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(copy, module)?)
}
