from rdfml_ext.methods.teapot import Teapot
from rdfml_ext.methods.resistance import Resistance
