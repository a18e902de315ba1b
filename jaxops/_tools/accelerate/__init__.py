"""Reading another library's traced program, and putting jaxops' ops into it."""
