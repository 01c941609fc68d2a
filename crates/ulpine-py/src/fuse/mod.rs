//! `ulpine.fuse`: the nodes that it traces, and the call that runs them.

mod node;
mod program;
mod repeats;

use node::Node;
use program::{Options, Program};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{IntoPyObjectExt, intern};

use crate::error::{Result, require};
use crate::policy::settings;

type Object<'py> = Bound<'py, PyAny>;

/// The base of `ulpine.Fused`, which has the `_function` and can `_trace` it. Calling it takes no Python frame.
#[pyclass(frozen, subclass, module = "ulpine._native")]
struct Programs {
    /// By the number of positional arguments, with the names of any others.
    traced: Py<PyDict>,
}

#[pymethods]
impl Programs {
    #[new]
    #[pyo3(signature = (*_args, **_named))]
    fn new(py: Python<'_>, _args: &Object<'_>, _named: Option<&Object<'_>>) -> Self {
        Programs { traced: PyDict::new(py).unbind() }
    }

    #[pyo3(signature = (*args, out=None, precision=None, determinism=None, device=None, **named))]
    fn __call__<'py>(
        this: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        out: Option<&Object<'py>>,
        precision: Option<&str>,
        determinism: Option<&str>,
        device: Option<&str>,
        named: Option<&Bound<'py, PyDict>>,
    ) -> Result<Object<'py>> {
        let (py, traced) = (this.py(), this.get().traced.bind(this.py()));
        let options = Options { out, settings: settings(precision, determinism)?, device };
        let keywords = || named.map_or(Ok(PyTuple::empty(py)), |named| PyTuple::new(py, named.keys()));
        let (key, values) = match named {
            None => (args.len().into_bound_py_any(py)?, args.clone()),
            Some(named) => {
                let values: Vec<_> = args.iter().chain(named.values()).collect();
                ((args.len(), keywords()?).into_bound_py_any(py)?, PyTuple::new(py, values)?)
            }
        };
        if values.iter_borrowed().any(|value| value.is_instance_of::<Node>()) {
            require!(out.is_none(), Type, "`out` is given inside a fused function; expected it at the outermost call");
            return Ok(this.getattr(intern!(py, "_function"))?.call(args, named)?);
        }
        let program = match traced.get_item(&key)? {
            Some(program) => program,
            None => {
                let program = this.call_method1("_trace", (args.len(), keywords()?))?;
                traced.set_item(key, &program).map(|()| program)?
            }
        };
        program.cast_exact::<Program>().map_err(PyErr::from)?.get().run(&values, &options)
    }
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Node>()?;
    module.add_class::<Program>()?;
    module.add_class::<Programs>()?;
    module.add_function(wrap_pyfunction!(node::meaning_of, module)?)
}
