# nn.functional.selu on mlx (cpu, torch 2.13.0+cpu)
# result: over 465 elements, it is 1.9e-06 too small on average, and rounding explains 1.2e-06
# only when: float32 or float64


import mlx.core as xp
import mlx.nn
import numpy as np


def to_array(values, dtype):
    if dtype == 'complex128':
        raise NotImplementedError('MLX has no complex128')
    return xp.array(values, dtype=getattr(xp, 'bool_' if dtype == 'bool' else dtype))


def to_numpy(array):
    xp.eval(array)
    return (np.array(array.astype(xp.float32) if array.dtype == xp.bfloat16 else array), str(array.dtype).split('.')[-1])


def gradients(function, arrays, cotangents):
    return xp.vjp(function, arrays, cotangents)[1]


def run(work, seed, wide):
    xp.random.seed(seed)
    return work()


def mapped(value, change):
    if isinstance(value, dict):
        return {key: mapped(item, change) for key, item in value.items()}
    if type(value).__module__.endswith('return_types'):
        value = (value.values, value.indices)
    if isinstance(value, (tuple, list)):
        return [mapped(item, change) for item in value]
    return change(value) if hasattr(value, 'dtype') and hasattr(value, 'shape') else value


operator = lambda x: mlx.nn.selu(x)


def fn(x):
    return operator(x)


def work():
    x = to_array(np.frombuffer(__import__('base64').b64decode('r3e5PVudGz/EnFK/5UZXP0znb78UHPi+goJgvzzBCr2oTnW/ZQvgPlZjMr9GMpk/fruZv7TT+j6hm0FAH7IKvgJjmb1xCOI/QDEBPvwzzz8cMH0+ANHUvvFljj9Sl9i+kAaKP24h2j7ktvE+4WjEPN9aF0Ckeq8+I1kTv+KMHL6UMam+eNC9Pf9ApT1PQAG+s0QBv2uqlr9GHKI/reSBP/PKrL8evn2//8Z0P1d6Ur+brSE+43Emvos2vL9tfR6/gFdfvi+uVr/ttdS/5LQsP5RePL4JMKA/vFZHPzuvir8ykDc/X+ymP3Puiz6GlFo/8pKUvxWmhD5EVGy+NO1zvIJ/OL/eVJG+Rmq8P5aF5T7wrjE+ZtUTv1uMKEA4pwi+qPE2PyOC7D4o7ytAnIpPPvSfir9cvZ6/Xzz3PjBrJD+XDcA9B0MdO4k6eb/O2IO+Kn4pv/R0CsAzh5Q/9/A0P2w4gL6mAqi+jJa8PhDz8z0K/co/0fw2vQR6gb9uqw48Mlnxv0uMnL3Wh/49YXCrvzeDyb5EPvY+QJ3iPosWPr+g+QZAJBBdvczxy75NgjhAadFTvwFly7+ONh6+GQFSP7UI9b8yi6A/4EUBv4FMST+7Pn29yO+PP99E0D5WsgC/TtCVPkn/DL7xu2I/9eiUvw4+n74giRQ/rvoPv/Akdz1ZmdS+bla1vSKTpT6JZtg/iiuQvwS6OMBFppQ/xVR8v/yFQz1//iE/AG4ev5nWWb8T2Bm/zCj2v9AiMT+Jm6U/soNPvtbsuD/a/+I+09QAwAlMPz96uxxAT+4JwPl7LUD15ba+pYNUvhf3jz7uY5E/cV0Lv1qu3z6AaaU/4srMP3VQQD8m4iA/Mr3JvxyIwb9QSqm/zZbRvx7nabwzV2C9kvZbvyYFVT/SIGw/wilnvt/dfz95FLk/VZnNv9TjqD8EXfK9lATbv0oSiT7BHso/Sn6LvjEuMb/K4lW/CFpCPz3CFT1/Oeg+FPALP8wUPT+pXcy+czmnPtN4gL53ARS/5gXSvzFY8r8c34s/wzfgvrD3pz7AYWS/dSjTvbHjnT40k2U/WMTsPidlZL8xK5G+JA4Rv0FAd78/iRs/f+4CPw6XrDzWKh+/yx9qvh0YEr4qdam/LqShP+x3NT0WKNA+UqWtv6CZzj5W2Ac/c8yjPy9rmT3au9Y/blZ2P1qOmT7K6SA/FFT1v3FwebwVIKc92e2oPyyEzz8sZcW9ghaAvpfV9T9a/kg/eNaTP45lk74J48E+9CSxvzDmh797wPG+r1SOPrpEvL6PdEu/aq/yvr5a/L5I0DI+7XI7QJVkgT+0Xpc/6Fwlv8YvDb/ey4A/9dplP2ujvL5rT7w7tVWMv9DHuL7aryu/j0Ouv3Sbpr9nsB0/16WqPyNY1D66LsQ/wOMTPz1KL79uIYE/AATfP5mUTb/Vp5U/kx1FPnzPtb8VtoG+pRimPyU4Zb4lKJI+4onmvsfadr7TZCY/QCoSP6KJ1T4PTum+H1ByPjyxzD608T/AMyX9P97klD+/zaA+9qqpP8pJjz/S9rC9MaT1PlLnHL6VzY2/tjtHvV3aYT+5oIe/g4cnv5XqEMAOxka/Ttc3v8AOl7/YCVW/Pdcav4ietj7PXrM/SFzqPfRytb4ffvG+ZFbAv8hXRr8j92o+zgOmvghhzj4nXEFA3CBvvfya877Uese/cuPSvL1YFj92Dci+0Ob/v6ornL54ZSVAnecav3Q8mTzR6ck+lqKtv7zCzL+I3lw/O/PuvVdNwD/L02A/y5LxPnZE1Tsrj+y+MWAcvrCu0L/e4xm/sDujP2m0hD+0FSI/iW8vPx1Diz4of0y/Vg6AP6/pID4vb+a+iHuov5/ebT+oTlq/heWHPxjf7D09Q9+/b3Wfv7OEJj9diea9zpPiPhfNcj7enFM/m+Dxv/J/ub6h6wW/OaKbv9cz2r27t/u9o0kSv2bVoLt6nmw+5tUCwDsyzT7pkDfAMbujvykcHj9xQB4/Nerev2wH1j9cdZw/cD2zvl/aXT+muvs+lyr5vjL7jr/kofQ+GIYLwCAkDD8PmZC/wROfvRyDd78zFNm9vnyUP4+9Bj8miC+/YlH6PtrkQj82uYK/hkeOv4R8Gr6Spt2/lwW2v6ICgT9TiVS+yeWNPvL0Sr84LiBAWrFGP0gVwz5NieC+GTy6v+M1UD8HKJ+/puWgvj71+L+85sI+T8+Mv6Tgvb/ztTu+TuyDP0XRUj8t4Nc/cI6Sv1FNiz4MGRa/p28ewB92k79lGji/48UNv/wS1j+haxW/cbqdPgRucL8MVfi/aaczP3bH2L4Sg7a/6dgCwI5TR78qqny/0HOqvlgoJr9yaRRAhUdCPzJhJrv3K58+DGM8PrFPFL6RSsM+EhdmPzPJdj/zPZI+VAmYvwuNVr//76M/AM/NPsh2mb5k5Jm/7lVGv0H7QT9PWiC/yGv/PmIitr+jsFa/f/eNP9azHj6ccZo/'), 'float32').reshape((31, 5, 1, 3)).copy(), 'float32')
    outputs = fn(x)
    result = mapped(outputs, lambda array: to_numpy(array)[0])
    dtypes = mapped(outputs, lambda array: to_numpy(array)[1])
    expected = np.frombuffer(__import__('base64').b64decode('897CPSaBIz/aYXy/EjFiP7vgiL/D2Sy/AWqDv/Dbb70guIq/X2frPhPdYb+u9qA/uFOdv6bFAz+ObEtAZQxkvrboAb46fu0/Gb4HPl612T8tA4U+KREZvzGelT+nPxu/DwaRP6Uw5T42+P0+K17OPGAHH0BDYLg+JPZEv385f74hTv2+KHDHPeehrT3selW+c3Ayv2qvm79hVKo/n3qIP+Gxpr9ihI2/CZiAP0NHfL8Z4Ck+hAqHvgVRrb/DvU+/u2SwvrZ/f79UU7a/h3Y1P5g/l74vT6g/C3JRP1PhlL+/3kA/8mKvP68Gkz6TqWU/6Iqav8pfiz7Og7m+1dXUvMkmZ7/ycd6+zPfFP6co8T4ssTo+4nBFvwUYMUC76GC+KzhAP+N/+D7FpjRAYhBaPjzYlL+27J+/ruIBP0HBLD9Vysk9MzwlOwgIjL/3W8y+oO9ZvxAsx78DD5w/fB0+P9ppx776zvu+USbGPrIoAD64R9U/o1CdvSszj7805xU8S+O+v0V8BL7BtwU+FBOmv9VvEr8vXQE/lBruPkvha7+H0Q1AsCy9vS3gE78g3UFAo099v9kZs7+g3YC+16ZcP2zbv7/3rqg/snEyv0GBUz9v39e9ADyXPxfU2j751DG/zmidPvuTZ77UOm4/N7qavzSc8L4JERw/x5tBv17WgT3e8Bi/J40YvjT4rT5MX+M/MxOYv/571L+pL5w/Kw6Nv8VvTT0XNSo/KK9PvzDxgL+iTUu/xSXAv/EdOj8IAa4/tR6lvhBNwj8ugu4+cPnCv/f+SD/HrSRAbPXGv7RHNkDYMQe/N7Oovq5Dlz4Ew5g/qvE8v5wF6z51zK0/+izXP5cQSj9UCik/xICyv+hrr7+OE6W/ZUW1v8UmzLw757+9ibyBvwjSXz+jGXg/hOa1vnFrhj+2dsI/o+Kzv+1zsT8R7Ui+DGG4v2cFkD4qXtQ/WKzWvq7NYL/h5H6/nDRMPwZaHT2l//M+ZQgTP/iqRj/QHxS/7rOvPvnBx75bnEW/UWu1vw8nv7+R9pI/mJsfv9B7sD7K0YS/s14wvgLlpT72NnE/c8X4PgPThL/GOt6+Ka9Cv0Vfi78FbCM/65EJPy5XtTyyYVC/cfm3vvFdb76dJ6W/MtapP0irPj3Ytdo+FRWnvy4T2T6Iuw4/dxqsP3kyoT37nuE/4WmBP21XoT5bEik/7+6/v9ib2bxHma89dH6xP58J2j+RayW+bjvHvjEmAUAjL1M/UlWbP1Ms4b6Vt8s+G6Wov280k78BYym/D4yVPuh6Cr8Ax3a/3+Upv7QjL78v4Ts+6fNEQAj0hz9nC58/JSlWv6fLPr+TU4c/WoJxP4O0Cr+V28U7E9uVv6RZCL/I6lu/jlynv2jOo78fryU/wUyzP0Ac3z4SIc4/R2MbPz4iX795rYc/n1LqPz91eL9IPp0/BxxPPuSpqr9xc8m+fISuPyeJtL4ukZk+7ysjv6DSwL6G1C4/ZJMZPzxd4D6ytyS/Npl+PgcS1z6x0tW/cv0EQG5xnD/k9Kg+KEWyP5iNlj9lBxW+PgwBP+7Bf76Vtpa/3PGqvdBNbT8nCpO/EyZYv7unyb98BnO/w5Zmv7Hlm780P36/HkNMv9Tgvz7wdrw/Jz72PVtNBr+dPim/2vSuvzitcr/c4HY+10b5vrjX2D7cKUtA+C/MvapmKr+jrLG//wM3vSj4HT/ekRG/0o7Cvyqk7L45yC1A11JMv2ABoTyLJtQ+2BOnv7CWs79LEWg/H0JGvlENyj/uOWw/SdL9Po4U4DuLhia/DvZ+vsD1tL8AWUu/XYKrP9huiz96TSo/mFQ4P6lSkj5Imne/b4yGPz4SKT75HCO/YrKkvwrueT83HoG/YsmOP47h+D2NtLm/FkqgvwT2Lj/OqT++qBDuPoQcfz58V14/WAe/v2PKCL+yVDe/SlOevzTyNb7vNlC+JelDv8kIDbyqnXg+tObDv5GZ1z4wQdS/OGqiv1cgJj92RiY/KJm5v2fh4D8bZKQ/0+8Ev+cZaT/6PgQ/FGwtv+lkl7+LhAA/iJnHvxQ/Ez+GUZi/NosGvqF1i7/YDjW+BwScP2uSDT8ZWV+/MIEDP3jGTD9C/o+/Qv2Wv3YbfL7yNLm/28Cqvx6Nhz9Gt6i+iheVPpBhdr9GTShARsRQP1v5zD7WyR+/y4Ksv1jEWj/iIqC/+rzyvtzbwL9yyMw+XSKWvxP8rb86xJa+mJyKP5GBXT8g0uI/MmyZv2Fdkj5iqke/jxvOv1ztmb9A0Ga/g2M/v43t4D+IAEe/q7mlPhMPib9+s8C/OMM8P15bG7/49aq/E+jDv814c78pKo2/uuT+vlTkVr/A7xtAKSFMPwwSkrvtPac+NfBFPjG+cr5XMc0+hMFxPyymgT8XqJk+h2ycv4Rmf7/RP6w/SD7YPt8f6b5XaZ2/uKtyvwfRSz+Mf1G/gS8GPxDNqr+TgX+/JiqVP7W/Jj41RqI/'), 'float32').reshape((465,)).copy().astype(float)
    unit = np.frombuffer(__import__('base64').b64decode('0jpbM0vxtzQL9w01NXf+NNL8GTX7dMI0QdcTNbAHNDQkDxw1JWqENLUY/jSDFTU1L/4wNVs+lDQg2uQ1n4xGNMq8NzQBl4U13LWYMwrsdDWSoxU0TjOsNPdRKDWbp6400SYjNV3rgDSe24408SloMkzosjVMbE806JTdNFeQDzTze440LV5gMyRWQzN2c2Q0gb7INFclLzXtnj818okZNR2IOzXuNB81CqsQNRboDTUdHL8z6aAYNCb7QjV7tek0LgJXNNa3DzW+HU01WCXMNJzATTQVWT01TKDrNH59JzWX+tg0UE9FNYVnJTRjLwE1RdwtNcTLHDRHtFA0Na+VNNEFAjUwQHo0xrZeNd6mhzRRB9Iz/h7eNAY7xzWFnSo0MT/YNPDHizSdO8s1b1L1M0NzJzVN6jM1Ax+SNGlZwjSgA2MzuuO5MAmJHTV252U0lS31NJIRYDXkkC81K+HVNBZXYDRtpI00G+teNMktkDOv8G814H4pNJEZITUbpKgxtL9WNT1CgTS5bpYzdtU6NdC9pDTViJE08+6FNLquBDW4i5811QopNDJcpjTEGNo1zHwONRR9STVEmIY0sTv4NNnWVzXWxD016L/INGnx7TSAhmY0gCMqNZoudjSYD8g06BUxNIXPUDQXAQY1fhEuNd1XhzQqk680QM/ZNCoREjP6Dqw0axlCNDq3QzQ1y381mhUrNX0LbzWetS818K8eNb4d5zK6e780DaXpNFYPETVWt+Q0fipYNa9h0TQpwUM1jMI5NLKWWjU6KYY0nVhbNdYe4jSAQ7k1GtRfNasQzTUTGJg0y6prNCQsKjRl2ys134/UNCgzhDQEhkM1mhJyNapS4zSeK7403dBINWVZRTUAtjk1Eu5LNVszNzSASYA0GvQRNUnM+zRrjgs1nKB+NN84FzWMxVo1915KNWuiRzWgIUE0Lm1PNRQGIjTv6W4144FxNGTn/DS/YA81MLvlNEcFsTLNP4k0cmmlNFeA3zTKo6Y0bKpFNDi6YDTmT940vBhMNfELVzVjVSU1C4+zNEqLRjQDbBU1h/kQNKOhOjTqrgc1Ee+LNGRtFTUeAno0DgXbNC3LHDWG2bc0KMSaNBQCTDLpbeo0oPhONAHGDjSRzDk1+BA/NbGA1jKTDHY0uPc7NZQ1dDT5kqA0xp1BNclYNTPa0n01HZcRNVqCNTSmNL40zexXNZ7rOTRwjEUzQ65HNdNKdTVbnDs03CJgNPdKkTUIle00/b8uNd5RfTSHLmU0vrk9Nf2aJTVhj740kT0oNEXKmzTwzwo1myK/NCsIxTRVXdMzZpLdNYnyGDXU7DI1Su7wNBul1jQFPhg1U9kHNRQLnDQIl14xdZYoNdhkmTQhaPc0IEg8NTVIODUDZbo0WbZJNcj/ejQ05Wc1sM+uNIYG+zQpoxg1ec6DNfTBCzUR5jA1h//oMyH/PzXfoWI0C1VENeYhVjRUwyw0bZG3NPTsWDQXr8Q00cWsNONofDSoTrk0LjYPNEj0cTQHjXA1IJ2VNZz/LzWAEz40zY1INUpfKTUe1WI0xS2RNAlPHzRojSk1jS9fNMV7BTVrayU11irzNLPcYjWlswg1zrQBNWdiLzWNAw81gsvlNO/cVzTOBVQ19oKKMwYXlzRxZr40ddNENXCBCDV83go02TeMNK/yczQXj+Q1TQdGNH+zvzQ34kc1ozU4NC23sTQZxKM0rOBaNVcchTRAgcM1Mt3lNIwhNTJcq240U/Y7NYYJSjW6iQI1BIUYNPtOYzWW4AQ1ScaONCAXfDFdV7s0RsU/NHiUSzUgxOQ0qfJANbPcHDUpl780K1/PNP6cJDTJRgs1/V0XNYY0vjOYgLc0rkg5NeaVDDX+QRE1jqIgNeD+izMf61A1WVM0NcXUxDT5AEk0XumFNAqADzRsIvo0Q+hWNa/jmTRJP840sx0yNTmmUTTnEkY0SmbcNHqPMzSv2As0i2NcNcOMcjRWyW41f7c2NWLkujRFD7s0TcxQNZT9fDWe8Dg1zo2VNJIeAzXZxpQ0lxnDNIdRKjUclZA0uYxgNfempTS3Wys1So9PNFXkHDXBI1A0h4QvNbhEnzQ9RPs0VvGTNEdf5jQK/iE16twpNRWDUjSRW1A19hhANcF+GDUcX4s0e7onNOGWCjXvVr01z9zqNIaYZjQRw7M0JRNCNeMc9jQ/JzQ1TYqINFj3WDWBYWY0qeYoNZa7QzW7uWg0K/AbNcMx+TRkLH81uJksNQ6pJDSvn+A0AN9nNQgrLTUk1QE19E/XND4LfTWY4N804HA6NPUwGjXtyVg1n1vUNMrGrjS3VEA1FmVcNfPzCDVvzx41qWCPNN/A8TS4ba81TqXlNK4EXDSrJTw0O67eM6R9HjSC12Y02vwHNfLaETUa3Sw0GPovNaqpDzXLx0E1EUZzNO0hgzSCFjE1mIAINShL5TR9r+s0cfWWNLImQDXjuA81as8nNayXuzP7jjY1'), 'float32').reshape((465,)).copy().astype(float)
    got = np.asarray(result).astype(float).flatten()
    # `unit` is each element's rounding error.
    errors = np.nan_to_num((got - expected) / unit).clip(-6, 6)
    relative_bias = (errors * expected / unit).sum() / (expected / unit).__pow__(2).sum()
    assert abs(relative_bias) <= 1.23e-06, f"relative_bias is {relative_bias:.3g}, and rounding explains 1.23e-06"


run(work, 1097265399, True)
