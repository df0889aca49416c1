"""A brittle star in an aquarium, on biorobot's MuJoCo model, with three tasks and two back ends."""
